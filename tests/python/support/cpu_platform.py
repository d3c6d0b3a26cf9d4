"""On x86 vLLM insists on a Triton that PyPI lacks. For any other processor it does without."""

from vllm.platforms import CpuArchEnum
from vllm.platforms.cpu import CpuPlatform

CpuPlatform.get_cpu_architecture = classmethod(lambda cls: CpuArchEnum.OTHER)
