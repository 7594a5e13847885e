"""The CPU that code is compiled for: this one, unless NUMBA_CPU_NAME or NUMBA_CPU_FEATURES names another."""

import functools
from typing import NamedTuple

from llvmlite import binding
from numba import config

# LLVM may leave these out of an Arm CPU's list, and go by the CPU's name.
_IMPLIED_ON_ARM = ("crc", "dotprod", "i8mm")
_PROBE = """
declare void @elsewhere()
define internal void @demanding() "target-features"="{features}" {{
  call void @elsewhere()
  ret void
}}
define void @plain() {{
  call void @demanding()
  ret void
}}
"""


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str

    def has(self, feature: str) -> bool:
        """Whether the CPU has this feature, as LLVM names it."""
        if f"+{feature}" in self.features.split(","):
            return True
        is_arm = self.triple.startswith(("aarch64", "arm64"))
        return is_arm and feature in _IMPLIED_ON_ARM and _is_implied(self, feature)

    def machine(self) -> binding.TargetMachine:
        return binding.Target.from_triple(self.triple).create_target_machine(self.cpu, self.features)


@functools.cache
def _is_implied(target: Target, feature: str) -> bool:
    """LLVM cannot be asked. But it inlines a function only into one whose CPU has all that it demands."""
    features = f"{target.features},+{feature}".lstrip(",")
    module = binding.parse_assembly(_PROBE.format(features=features))
    module.triple = target.triple
    passes = binding.create_pass_builder(target.machine(), binding.create_pipeline_tuning_options())
    passes.getModulePassManager().run(module, passes)
    return "@demanding" not in str(module)


@functools.cache
def current() -> Target:
    """As Numba chooses it."""
    features = config.CPU_FEATURES
    if features is None:
        try:
            listed = binding.get_host_cpu_features()
        except RuntimeError:  # this system does not tell
            listed = {}
        usable = {name: on and (config.ENABLE_AVX or name[:3] != "avx") for name, on in listed.items()}
        features = ",".join(("+" if usable[name] else "-") + name for name in sorted(usable))
    cpu = binding.get_host_cpu_name() if config.CPU_NAME is None else config.CPU_NAME
    return Target(binding.get_process_triple(), cpu, features)
