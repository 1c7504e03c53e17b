"""What python_bindings.py binds beside the ops, layers and optimizers. Of these headers it takes only what is named."""

HEADERS = [f"{layer}/include/kiln/*.h" for layer in ("core", "ops", "compiler", "io", "check", "exporter")]
HEADERS += ["io/include/kiln/io/*.h", "nn/include/kiln/nn/attention.h", "nn/include/kiln/optim/*.h"]

# Functions of `kiln` and of `kiln.io`, and those whose Python form is written by hand.
TOP_LEVEL = [
    "allow_tf32", "autocast_down", "autocast_dtype", "autocast_up", "best_autocast_dtype", "cuda_device_count",
    "empty_cache", "has_onnx", "is_grad_enabled", "memory_stats", "random_state", "reset_peak_memory",
    "set_allow_tf32", "set_memory_limit", "set_num_threads", "synchronize",
]  # fmt: skip
FOR_IO = ["load_image", "load_metadata", "map_tensor", "random_resized_crop", "resize", "resize_and_crop", "save_image"]
ONLY_BOUND = [
    "clip_grad_norm_", "clip_grad_value_", "decode_image", "make_grid", "manual_seed", "map_tensors", "num_threads",
    "promote_types", "save", "save_tensor",
]  # fmt: skip

# Classes of the extension, each with its methods. Its own name stands for its constructor.
CLASSES = {
    "distributions::Distribution": "batch_shape sample log_prob entropy",
    "distributions::Normal": "Normal loc scale rsample",
    "distributions::Categorical": "Categorical probs logits",
    "distributions::Bernoulli": "Bernoulli probs logits",
    "io::BatchesBase": "size epoch",
    "optim::Optimizer": "step step_unless zero_grad parameters lrs set_lrs set_group_lr state_dict load_state_dict",
    "optim::Scheduler": "Scheduler step step_count state_dict load_state_dict",
    "optim::GradScaler": "GradScaler scale unscale_ step update get_scale state_dict load_state_dict",
}

# Results that become Python classes, each with its base.
RESULTS = dict.fromkeys(("CompileStats", "MemoryStats", "RandomState"), "NamedTuple")
RESULTS |= {"CheckOpReport": "ReportOfFindings", "GradcheckReport": "Report"}

# Options that the extension reads from a dict, with `options_from`.
OPTIONS = ["CheckFunctionOptions", "CheckOpOptions", "GradcheckOptions", "OnnxOptions", "nn::AttendOptions"]
OPTIONS += ["io::BatchOptions", "io::ImageFolderOptions", "io::TableOptions"]
