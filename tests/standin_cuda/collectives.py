"""Collectives between processes. gloo stands in for NCCL, on the same memory seen from the host."""

import warnings

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

from tests.standin_cuda.kernels import on_host

# Each of these returns its first argument and a handle to wait on, or the handle alone.
COLLECTIVES = (
    "allreduce_", "allreduce_coalesced_", "broadcast_", "scatter_", "barrier", "alltoall_base_",
    "allgather_", "_allgather_base_", "allgather_into_tensor_coalesced_",
    "reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_",
)  # fmt: skip
_c10d = torch.library.Library("c10d", "IMPL")


def _through_gloo(collective):
    def kernel(*args):
        with torch.no_grad():
            result = collective(*tree_map_only(torch.Tensor, on_host, args))
        returns_tensors = isinstance(result, tuple)
        dist.Work.unbox(result[-1] if returns_tensors else result).wait()
        finished = torch.futures.Future()
        finished.set_result(args[0])  # DDP reads its buckets from the future, so those must be the device's tensors
        work = torch._C._distributed_c10d._create_work_from_future(finished).boxed()
        return (args[0], work) if returns_tensors else work

    return kernel


def install():
    dist.Backend.default_device_backend_map["cuda"] = "gloo"
    dist.Logger.set_runtime_stats_and_log = lambda logger: None  # DDP times its steps with CUDA events
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that torch's own kernels, which need CUDA streams, are replaced
        for name in COLLECTIVES:
            _c10d.impl(name, _through_gloo(getattr(torch.ops.c10d, name).default), "CUDA", allow_override=True)
