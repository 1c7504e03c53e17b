"""The PyTorch side of `bench`, which sends the chosen cases of cases.json on stdin.

It prints one line of JSON for each case, with the microseconds of a call in each mode that was tried,
and on a GPU the peak memory of a training step.
"""

import importlib.util
import json
import sys


def main() -> None:
    if importlib.util.find_spec("torch") is None:
        sys.exit(f"no peer: PyTorch is not installed for {sys.executable}")
    import torch
    import torch_kernels
    import torch_train

    request = json.load(sys.stdin)
    device = torch.device(request["device"])
    if device.type == "cuda":
        if not torch.cuda.is_available():
            sys.exit(f"no peer: PyTorch {torch.__version__} cannot use the GPU")
        torch.cuda.set_device(device)
        torch.cuda.set_stream(torch.cuda.Stream())  # type: ignore[no-untyped-call]  # the default cannot be captured
    torch.set_num_threads(request["threads"])
    torch.backends.cudnn.benchmark = True
    print(f"timing PyTorch {torch.__version__}, cases: {len(request['cases'])}", file=sys.stderr)

    training = torch_train.Timer(device, request["training_modes"])
    for case in request["cases"]:
        try:
            times = training.measure(case) if "workload" in case else torch_kernels.measure(case, device)
            line = {"case": case["name"], "peer_modes_us": times}
            if case.get("compiled") and device.type == "cuda":
                line["peer_peak_mib"] = torch_train.eager_peak_mib(case, device)
        except Exception as error:  # the other cases are still worth having
            print(f"the peer failed on {case['name']}: {error!r:.500}", file=sys.stderr)
        else:
            print(json.dumps(line), flush=True)


if __name__ == "__main__":
    main()
