#pragma once

#include "recurrent/arguments.h"
#include "recurrent/cell.h"
#include "recurrent/gpu/product.cuh"

// The loop over the steps, which NVRTC compiles for the sizes `P` of a plan.
//
// A cluster of blocks takes a few rows of the batch through all their steps. Each block owns some of the hidden units.
// It keeps the weights of their gates on the chip, and each of its threads keeps the state of a few cells in registers.
// A step is a product and then the cells. Going forward, a block needs the whole of h, so each sends its units' h to
// all. Going back, it has its own gates' gradients, which give a part of every unit's, so it sends each part to the
// unit's owner. Where one block holds all the weights there is no cluster, and a message is a plain store.
//
// Little work is done at each step, so its time is the latency of one chain: message, product, cells, message. Loads
// and stores of global memory stay off that chain, all the more where the cells have warps of their own.
namespace kiln::recurrent {

/// One of a thread's cells. One that lies beyond the batch or the units reads another's values, and stays zero.
template <class P>
struct Cell {
  static constexpr int count = P::rows * P::units, threads = P::threads - P::first_cell_thread;
  static constexpr int per_thread = (count + threads - 1) / threads;

  unsigned index, row, unit;  // within the block
  bool is_in_block, exists;
  int batch_row, hidden_unit;

  __device__ __forceinline__ Cell(int i, int batch) {
    index = i * threads + threadIdx.x - P::first_cell_thread;
    is_in_block = (P::first_cell_thread == 0 && (i + 1) * threads <= count) || index < count;
    row = index / P::units;
    unit = index % P::units;
    batch_row = blockIdx.x / P::blocks * P::rows + row;
    hidden_unit = blockIdx.x % P::blocks * P::units + unit;
    exists = is_in_block && batch_row < batch && hidden_unit < P::hidden;
    if (!exists) batch_row = hidden_unit = 0;
  }

  /// Its first element in a tensor that has `runs` runs of all the units at each place.
  template <class T>
  __device__ __forceinline__ T* in(T* tensor, int64_t place, int runs = 1) const {
    return tensor + place * (runs * P::hidden) + hidden_unit;
  }

  template <class V, class S>
  __device__ __forceinline__ State<V> read(const S* h, const S* c) const {
    return {exists && h != nullptr ? convert<V>(*in(h, batch_row)) : 0,
            exists && c != nullptr ? convert<V>(*in(c, batch_row)) : 0};
  }

  template <class V, class S>
  __device__ __forceinline__ void write(S* h, S* c, const State<V>& state) const {
    if (exists) *in(h, batch_row) = convert<S>(state.h);
    if (exists && c != nullptr) *in(c, batch_row) = convert<S>(state.c);
  }
};

/// Calls `body(i, cell)` for each of the thread's cells.
template <class P, class Body>
__device__ __forceinline__ void for_cells(int batch, const Body& body) {
#pragma unroll
  for (int i = 0; i < Cell<P>::per_thread; ++i) {
    const Cell<P> cell(i, batch);
    if (cell.is_in_block) body(i, cell);
  }
}

extern __shared__ __align__(16) unsigned char shared_bytes[];

/// Clears the vectors, whose padding is multiplied too, and opens the mailbox.
template <class P>
__device__ __forceinline__ void prepare(Shared<P>& shared) {
  for (int i = threadIdx.x; i < sizeof(shared.vectors) / 16; i += P::threads)
    reinterpret_cast<uint4*>(shared.vectors)[i] = {};
  if constexpr (P::blocks > 1) {
    shared.mailbox.open();
  } else {
    __syncthreads();
  }
}

template <class P, class T, class S>
__device__ __forceinline__ void walk(const Arguments<T, S>& a) {
  using V = Compute<T>;
  using Memory = Shared<P>;
  using Operand = typename Memory::Operand;
  constexpr bool is_lstm = P::gates == 4;
  constexpr int cells = Cell<P>::per_thread;
  auto& shared = *reinterpret_cast<Memory*>(shared_bytes);
  const Product<P> product(shared, a.weight);

  State<V> state[cells];
  V bias[cells][P::gates];
  for_cells<P>(a.batch, [&](int i, const Cell<P>& cell) {
    state[i] = cell.template read<V, S>(a.first_h, a.first_c);
    for (int gate = 0; gate < P::gates; ++gate)
      bias[i][gate] = !is_lstm && a.bias != nullptr ? convert<V>(*cell.in(a.bias, gate)) : 0;
  });

  // Neighbouring lanes gather 16 bytes of h, and share out the blocks that those must reach.
  const auto send_h = [&](int message) {
    for_cells<P>(a.batch, [&](int i, const Cell<P>& cell) {
      (P::blocks > 1 ? shared.outbox[cell.index] : shared.vectors[0][cell.row][cell.unit]) =
          Memory::operand(state[i].h);
    });
    if constexpr (P::blocks > 1) {
      constexpr int lanes = cuda::pack_size<Operand>;
      __syncwarp();
      for_cells<P>(a.batch, [&](int, const Cell<P>& cell) {
        const int lane = threadIdx.x % lanes, first = blockIdx.x % P::blocks * P::units + cell.unit - lane;
        const auto pack = cuda::load<lanes>(shared.outbox + cell.index - lane);
#pragma unroll
        for (int block = 0; block < P::blocks; block += lanes) {
          if (block + lane < P::blocks)
            shared.mailbox.send(message, block + lane, &shared.vectors[message & 1][cell.row][first], pack);
        }
      });
    } else {
      __syncthreads();
    }
  };
  const auto receive_h = [&](int message) {
    if constexpr (P::blocks > 1) shared.mailbox.receive(message, P::blocks * Cell<P>::count * sizeof(Operand));
  };

  // What a step reads is loaded during the step before.
  T loaded[cells][P::gates];
  uint8_t loaded_within[cells];
  V gates[cells][P::gates];
  bool is_within[cells];
  const auto load = [&](int step) {
    for_cells<P>(a.batch, [&](int i, const Cell<P>& cell) {
      const int64_t place = a.place(step, cell.batch_row);
      for (int gate = 0; gate < P::gates; ++gate) loaded[i][gate] = cell.in(a.gates, place, P::gates)[gate * P::hidden];
      loaded_within[i] = a.is_within != nullptr ? a.is_within[place] : 1;
    });
  };
  const auto make_ready = [&] {
    for_cells<P>(a.batch, [&](int i, const Cell<P>& cell) {
      for (int gate = 0; gate < P::gates; ++gate) gates[i][gate] = convert<V>(loaded[i][gate]);
      is_within[i] = cell.exists & (loaded_within[i] != 0);
    });
  };
  load(0);
  prepare(shared);
  make_ready();
  send_h(0);
#pragma unroll 1
  for (int step = 0; step < a.steps; ++step) {
    load(min(step + 1, a.steps - 1));
    const int buffer = step % Memory::buffers;
    receive_h(step);
    product.multiply(buffer, [&](int split, int row, int line, const auto& pair) {
      if (line < Memory::width) cuda::store(&shared.parts[buffer][split][row][line], pair);
    });
    __syncthreads();

    V sums[cells][sum_count];
    State<V> before[cells];
    for_cells<P>(a.batch, [&](int i, const Cell<P>& cell) {
      for (int k = 0; k < sum_count; ++k) sums[i][k] = k < P::gates ? gates[i][k] : 0;
#pragma unroll
      for (int gate = 0; gate < P::gates; ++gate) {
        V& sum = sums[i][sum_of_product(is_lstm, gate)];
        if (!is_lstm) sum += bias[i][gate];
        for (const auto& part : shared.parts[buffer]) sum += part[cell.row][gate * P::units + cell.unit];
      }
      before[i] = state[i];
      const State<V> next = next_state(is_lstm, sums[i], state[i]);
      if (is_within[i]) state[i] = next;
    });
    send_h(step + 1);

    for_cells<P>(a.batch, [&](int i, const Cell<P>& cell) {
      const int64_t place = a.place(step, cell.batch_row);
      if (cell.exists) *cell.in(a.outputs, place) = convert<S>(state[i].h);
      if (!cell.exists || a.sums == nullptr) return;
      for (int k = 0; k < sum_count; ++k) cell.in(a.sums, place, sum_count)[k * P::hidden] = convert<T>(sums[i][k]);
      *cell.in(a.h_before, place) = convert<T>(before[i].h);
      if (is_lstm) *cell.in(a.c_before, place) = convert<S>(before[i].c);
    });
    make_ready();
  }
  receive_h(a.steps);
  for_cells<P>(a.batch, [&](int i, const Cell<P>& cell) { cell.write(a.last_h, a.last_c, state[i]); });
  if constexpr (P::blocks > 1) shared.mailbox.close();
}

template <class P, class T, class S>
__device__ __forceinline__ void walk_back(const Arguments<T, S>& a) {
  using V = Compute<T>;
  using Memory = Shared<P>;
  constexpr bool is_lstm = P::gates == 4;
  constexpr int cells = Cell<P>::per_thread;
  auto& shared = *reinterpret_cast<Memory*>(shared_bytes);
  const Product<P> product(shared, a.weight);

  // What a step reads is loaded during the step before, and becomes slopes while that one's message is on its way.
  struct {
    T sums[sum_count];
    std::conditional_t<is_lstm, S, T> memory;
    S doutput;
    uint8_t is_within;
  } loaded[cells];
  struct {
    Slopes<V> slopes;
    V doutput;
    bool is_within;
  } ready[cells];
  const auto load = [&](int step) {
    for_cells<P>(a.batch, [&](int i, const Cell<P>& cell) {
      const int64_t place = a.place(step, cell.batch_row);
      for (int k = 0; k < sum_count; ++k) loaded[i].sums[k] = cell.in(a.sums, place, sum_count)[k * P::hidden];
      if constexpr (is_lstm) {
        loaded[i].memory = *cell.in(a.c_before, place);
      } else {
        loaded[i].memory = *cell.in(a.h_before, place);
      }
      loaded[i].doutput = *cell.in(a.outputs, place);
      loaded[i].is_within = a.is_within != nullptr ? a.is_within[place] : 1;
    });
  };
  const auto make_ready = [&] {
    for_cells<P>(a.batch, [&](int i, const Cell<P>& cell) {
      V sums[sum_count];
      for (int k = 0; k < sum_count; ++k) sums[k] = convert<V>(loaded[i].sums[k]);
      ready[i] = {slopes_of(is_lstm, sums, convert<V>(loaded[i].memory)), convert<V>(loaded[i].doutput),
                  cell.exists && loaded[i].is_within != 0};
    });
  };

  State<V> dstate[cells];
  for_cells<P>(a.batch, [&](int i, const Cell<P>& cell) { dstate[i] = cell.template read<V, S>(a.last_h, a.last_c); });
  const auto receive_parts = [&](int message) {
    if constexpr (P::blocks > 1) {
      shared.mailbox.receive(message, Memory::part_count * Cell<P>::count * sizeof(V));
    } else {
      __syncthreads();
    }
    for_cells<P>(a.batch, [&](int i, const Cell<P>& cell) {
      for (const auto& part : shared.parts[message % Memory::buffers]) dstate[i].h += part[cell.row][cell.unit];
    });
  };

  load(0);
  prepare(shared);
  make_ready();
#pragma unroll 1
  for (int step = 0; step < a.steps; ++step) {
    load(min(step + 1, a.steps - 1));
    if (step > 0) receive_parts(step - 1);
    const int buffer = step % Memory::buffers;
    V dsums[cells][sum_count];
    for_cells<P>(a.batch, [&](int i, const Cell<P>& cell) {
      dstate[i].h += ready[i].doutput;
      const State<V> before = step_back(is_lstm, ready[i].slopes, dstate[i], dsums[i]);
      if (ready[i].is_within) dstate[i] = before;
      for (V& dsum : dsums[i]) dsum = ready[i].is_within ? dsum : 0;
#pragma unroll
      for (int gate = 0; gate < P::gates; ++gate) {
        shared.vectors[buffer][cell.row][gate * P::units + cell.unit] =
            Memory::operand(dsums[i][sum_of_product(is_lstm, gate)]);
      }
    });
    __syncthreads();
    product.multiply(buffer, [&](int split, int row, int line, const auto& pair) {
      const int owner = line / P::units;
      V* to = &shared.parts[buffer][blockIdx.x % P::blocks * P::splits + split][row][line % P::units];
      if (owner >= P::blocks) return;
      if constexpr (P::blocks > 1) {
        shared.mailbox.send(step, owner, to, pair);
      } else {
        cuda::store(to, pair);
      }
    });

    for_cells<P>(a.batch, [&](int i, const Cell<P>& cell) {
      if (!cell.exists) return;
      const int64_t place = a.place(step, cell.batch_row);
#pragma unroll
      for (int gate = 0; gate < P::gates; ++gate) {
        cell.in(a.gates, place, P::gates)[gate * P::hidden] = convert<T>(dsums[i][gate]);
        if (!is_lstm)
          cell.in(a.products, place, P::gates)[gate * P::hidden] = convert<T>(dsums[i][sum_of_product(is_lstm, gate)]);
      }
    });
    make_ready();
  }
  receive_parts(a.steps - 1);
  for_cells<P>(a.batch, [&](int i, const Cell<P>& cell) { cell.write(a.first_h, a.first_c, dstate[i]); });
  if constexpr (P::blocks > 1) shared.mailbox.close();
}

}  // namespace kiln::recurrent
