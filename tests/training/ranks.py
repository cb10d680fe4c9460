"""One of two training processes: `python -m tests.training.ranks FOLDER RANK`."""

import sys
from datetime import timedelta
from pathlib import Path

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import onnx_fx

RANKS = 2


def batches():
    """Enough steps that the loop is rearranged, and rows that the ranks share evenly."""
    return torch.randn(3, 20, 2 * RANKS, 4, generator=torch.Generator().manual_seed(0))


def images():
    return torch.randn(2, 2 * RANKS, 3, 8, 8, generator=torch.Generator().manual_seed(0)) / 4


def train(module, data):
    optimiser = torch.optim.SGD(module.parameters(), 0.1, momentum=0.9)
    for x in data:
        optimiser.zero_grad()
        module(x).square().mean().backward()
        optimiser.step()


def _shard(module, layers):
    mesh = init_device_mesh("cpu", (RANKS,))
    for layer in layers:
        fully_shard(layer, mesh=mesh)
    return fully_shard(module, mesh=mesh)


WRAPPERS = {
    "ddp": nn.parallel.DistributedDataParallel,
    "fsdp": lambda module: _shard(module, []),
    "fsdp_by_layer": lambda module: _shard(module, [module.query, module.value]),
}


def main(folder, rank):
    torch.set_num_threads(1)
    distributed.init_process_group(
        "gloo", (folder / "store").as_uri(), timedelta(minutes=3), RANKS, rank
    )
    for name, wrap in WRAPPERS.items():
        module = wrap(onnx_fx.load(folder / "model.onnx"))
        train(module, batches().chunk(RANKS, 2)[rank])
        onnx_fx.save(module, folder / f"{name}_{rank}.onnx")
    module = onnx_fx.load(folder / "hybrid.onnx", blocks=True)
    train(_shard(module, [*module.layer1, *module.blocks]), images().chunk(RANKS, 1)[rank])
    onnx_fx.save(module, folder / f"fsdp_by_block_{rank}.onnx")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
