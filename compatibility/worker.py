"""Runs cases of one suite in this process, which `run.py` starts under `bevel run` or `bevel check`."""

import argparse
import faulthandler
import importlib
import json
import os
import time
import traceback
from fnmatch import fnmatch

import torch
from cases import CASES, Case, Wrong
from triton import knobs

_SECONDS_FOR_A_CASE = 600


def outcome_of(case: Case) -> dict[str, object]:
    kernels: set[str] = set()

    def note_launch(launch: knobs.LaunchHook) -> None:
        kernels.add(launch.get()["name"])

    knobs.runtime.launch_enter_hook.add(note_launch)
    torch.manual_seed(0)
    start = time.perf_counter()
    try:
        case.run()
        status, detail = ("right", "") if kernels else ("failed", "it launched no kernel")
    except Wrong as error:
        status, detail = "wrong", str(error)
    except Exception as error:
        traceback.print_exc()
        status, detail = "failed", f"{type(error).__name__}: {getattr(error, 'message', None) or error}"
    knobs.runtime.launch_enter_hook.remove(note_launch)
    return {"status": status, "detail": detail, "kernels": sorted(kernels), "seconds": time.perf_counter() - start}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite")
    parser.add_argument("log", help="a line of JSON is added before and after each case; those it names are skipped")
    parser.add_argument("--only", default="*")
    parser.add_argument("--sample", action="store_true")
    arguments = parser.parse_args()
    importlib.import_module(f"suites.{arguments.suite}")
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    os.environ["TRITON_F32_DEFAULT"] = "ieee"

    with open(arguments.log, "a+", buffering=1) as log:
        log.seek(0)
        tried = {json.loads(line)["case"] for line in log}
        for name, case in CASES.items():
            is_chosen = any(fnmatch(name, pattern) for pattern in arguments.only.split(","))
            if is_chosen and name not in tried and (case.is_sample or not arguments.sample):
                print(json.dumps({"case": name, "status": "crashed", "detail": "the process ended"}), file=log)
                faulthandler.dump_traceback_later(_SECONDS_FOR_A_CASE, exit=True)
                outcome = outcome_of(case)
                faulthandler.cancel_dump_traceback_later()
                print(json.dumps({"case": name, **outcome}), file=log)
                print(f"{name}: {outcome['status']} ({outcome['seconds']:.1f} s) {outcome['detail']}", flush=True)


if __name__ == "__main__":
    main()
