import os
import subprocess
import sys


def test_ddp_and_fsdp2_with_two_ranks_match_a_single_process():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    environment = (
        os.environ | {"CUDA_VISIBLE_DEVICES": ""} | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})
    )
    command = [*torchrun, *rendezvous, "-m", "tests.programs.distributed_training"]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)
    assert process.returncode == 0, process.stderr
    assert process.stderr.count("passed") == 2
