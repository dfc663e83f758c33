"""Compile a whole jitted fit for an H100, on a machine that need not have one.

It needs `jax[cuda13]`. It prints each GPU path's temporaries, and fails if they pass 2 GiB, or if
NVIDIA's assembler refuses a kernel.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from importlib import resources
from pathlib import Path

# JAX reads these on import. Tuning would need the device, as would its check of the CUDA libraries.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_gpu_autotune_level=0"

import jax
from jax.experimental import topologies

import jaxboost as jb

LIMIT = 2 << 30
H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 12 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  driver_version: "13.0.0"
  runtime_version: "13.0.0"
  core_count: 132
  fpus_per_core: 128
  clock_rate_ghz: 1.98
  device_memory_size: 84942979072
  memory_bandwidth: 3352320000000
  l2_cache_size: 52428800
  shared_memory_per_core: 233472
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448
  registers_per_core_limit: 65536
  registers_per_block_limit: 65536
  threads_per_warp: 32
  threads_per_core_limit: 2048
  threads_per_block_limit: 1024
  thread_dim_limit_x: 1024
  thread_dim_limit_y: 1024
  thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
}
"""


def compile_fit(kernels, rows, features, depth):
    """X and y are traced, so binning is part of the program."""

    def fit(X, y):
        return jb.fit("logistic", X, y, max_depth=depth, kernels=kernels, verbose=0).forest

    jax.devices()  # loads the CUDA plugin
    h100 = topologies.get_topology_desc(platform="cuda", target_config=H100, topology="1x1x1")
    there = jax.NamedSharding(jax.sharding.Mesh(h100.devices, "device"), jax.P())
    X, y = (jax.ShapeDtypeStruct(s, "float32", sharding=there) for s in ((rows, features), (rows,)))
    return jax.jit(fit).lower(X, y).compile()


def assemble_kernels(compiled):
    """XLA leaves PTX that it is given to the driver, so compiling has not checked it."""
    ptxas = resources.files("nvidia.cu13") / "bin" / "ptxas"
    for escaped in sorted(set(re.findall(r'kernel_data="([^"]*)"', compiled.as_text()))):
        with tempfile.TemporaryDirectory() as folder:
            ptx = re.sub(r"\\(\w\w)", lambda code: chr(int(code[1], 16)), escaped)
            Path(folder, "kernel.ptx").write_text(ptx)
            subprocess.run(
                [ptxas, "--verbose", "-arch=sm_90", "kernel.ptx"], cwd=folder, check=True
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--features", type=int, default=28)
    parser.add_argument("--depth", type=int, default=8)
    parser.add_argument("--kernels", nargs="+", default=["xla", "cuda"])
    args = parser.parse_args()
    largest = 0
    for kernels in args.kernels:
        compiled = compile_fit(kernels, args.rows, args.features, args.depth)
        assemble_kernels(compiled)
        size = compiled.memory_analysis().temp_size_in_bytes
        print(
            f"kernels={kernels!r}, {args.rows:,} x {args.features}, depth {args.depth}: "
            f"{size / 2**30:.2f} GiB of temporaries"
        )
        largest = max(largest, size)
    if largest > LIMIT:
        sys.exit(f"That is over the limit of {LIMIT >> 30} GiB.")


if __name__ == "__main__":
    main()
