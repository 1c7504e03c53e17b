#pragma once

#include "kiln/detail/weight_update.h"
#include "links.h"

namespace kiln::detail {

/// Makes a traced program, and runs every pass over it. Under an observer of values, such as AnomalyMode, which must
/// meet each op that the user called, it runs none; the plan then holds only while there is one.
Program rewritten_program(const Recording& recording, const Variables& variables, bool has_regions);

// regions.cpp: makes one launch of a small network's products and all between them, where that pays.
void fuse_regions(Program& program);

// early_starts.cpp: on a GPU, moves each sort up to where its index is made, and each layer's update to where its
// gradient is. They then run on side lanes.
void start_calls_early(Program& program);

// The rows of the table in passes.cpp. Those that take a link are tried on each call of an op; the others see the whole
// program.

// needless_calls.cpp
/// Removes calls whose writes nothing needs.
void drop_dead_calls(Rewriter& rewriter);
/// Does once what the step repeats on the same values, such as a cast, a table of positions or the sort of an index.
void merge_repeated_calls(Rewriter& rewriter);
/// Does once a `cat` that the step repeats on the same values.
void merge_repeated_cats(Rewriter& rewriter);
/// Turns the first sum into a tensor of zeros, such as a gradient's, into a copy.
void drop_zeroing(Rewriter& rewriter, const Link& fill);
/// Removes a copy that changes neither dtype nor layout, where one tensor can serve as both.
void drop_copy(Rewriter& rewriter, const Link& copy);
/// Runs once, while compiling, what makes small constants, such as the 1 that a backward pass starts from.
void fold_constants(Rewriter& rewriter);

// index_sums.cpp
/// Gives `gather` or `scatter_add` its index from before a `repeat`, since an expanded one costs only what its row
/// does.
void read_index_unrepeated(Rewriter& rewriter, const Link& user);
/// Has a sum by an index start from what would be added to it next, or from nothing in place of zeros.
void choose_base_of_index_add(Rewriter& rewriter, const Link& sum);
/// Has it select and scale its own terms.
void fold_terms_into_index_add(Rewriter& rewriter, const Link& sum);
/// Has a sum along the rows of a product select those rows itself.
void fold_selections_into_sum(Rewriter& rewriter, const Link& sum);

// slice_sums.cpp: makes one `cat` of the adds that sum the gradients of a tensor's slices.
void join_slice_gradients(Rewriter& rewriter, const Link& add);

// merge_products.cpp: makes one of products that share an operand, or that are added up.
void merge_products(Rewriter& rewriter);

// large_loss.cpp
/// Rewrites a `cross_entropy` of a product, and its backward pass, to have about so many classes in memory at once.
void split_loss(Rewriter& rewriter, const Link& loss, int64_t classes_at_once);
/// Does that where it pays.
void split_large_loss(Rewriter& rewriter, const Link& loss);

// joined_memory.cpp
/// Gives the pieces of a `cat`, or the copies that share out a tensor, their memory inside the whole: see in_place.h.
void lay_pieces_in_place(Rewriter& rewriter);

// attention_written_out.cpp: turns two products round a softmax, and their backward pass, into attention's two ops.
void fuse_written_attention(Rewriter& rewriter, const Link& softmax);

// attention.cpp
/// Has the readers of a copy of attention's result, or of a gradient, read the original.
void drop_copy_after_attention(Rewriter& rewriter, const Link& copy);
/// Gives attention the key and value from before their heads were repeated for grouped queries.
void share_repeated_heads(Rewriter& rewriter, const Link& attention);
/// Has attention write its gradients where `cat` would copy them.
void join_attention_grads(Rewriter& rewriter, const Link& cat);

// pooling.cpp
/// Moves a function that never falls, such as relu, and its gradient, to the small side of the max pooling after it.
void pool_before_monotonic(Rewriter& rewriter, const Link& pool);
/// Takes a sum over the images of a pooling's gradient, such as a bias's gradient, from the pooled side.
void sum_before_unpooling(Rewriter& rewriter, const Link& sum);

// products.cpp
/// On a GPU, makes a matrix product of a convolution that embeds patches, or of its weight's gradient.
void multiply_patches(Rewriter& rewriter, const Link& conv);
/// On a GPU, makes elementwise ops and a sum of a batch of products with a vector, so that they fuse.
void write_out_vector_products(Rewriter& rewriter, const Link& product);
/// Has a bf16 product that is only cast to f32 write f32 itself.
void widen_product(Rewriter& rewriter, const Link& cast);
/// Makes an `add` of a bias that a convolution's kernel would add in a pass of its own, so that it fuses.
void split_off_bias(Rewriter& rewriter, const Link& conv);

// updates.cpp
/// The optimizer's call at `step`, if it is one, and if no weight or gradient of it shares its storage with another.
std::optional<WeightUpdate> update_at(const Rewriter& rewriter, int step);
/// Has the optimizer's calls scale the gradients that `clip_grad_norm_` would scale just before them.
void clip_in_update(Rewriter& rewriter, const Link& clip);
/// Has the optimizer's call write the 16-bit copies of its weights, which the next replay would begin by making.
void cast_in_update(Rewriter& rewriter);

// recompute_activations.cpp: lowers the peak of memory, by making large activations again for the backward pass.
void recompute_activations(Rewriter& rewriter);

}  // namespace kiln::detail
