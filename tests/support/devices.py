"""WebGPU without a GPU. A test that uses it carries the marker `external`.

    from tests.support.devices import webgpu

    ad.Trainer(step, provider=webgpu())
    onnxruntime.InferenceSession(model, providers=[webgpu()], enable_fallback=False)

A process that the test starts afterwards inherits the settings, and needs only `--provider`.

The driver is SwiftShader, which comes with Chromium, so Debian needs the packages `chromium` and `libvulkan1`.
Mesa's is too old in Debian 12. Set VK_DRIVER_FILES to use another driver, or a real GPU's.
"""

import ctypes.util
import importlib.util
import os
from pathlib import Path

from onnx_autodiff.backends.providers import Provider
from tests.runtime.needs import require

WEBGPU = "WebGpuExecutionProvider"

_SWIFTSHADER = Path("/usr/lib/chromium/vk_swiftshader_icd.json")


def use_software_driver():
    require(importlib.util.find_spec("onnxruntime_ep_webgpu"), "onnxruntime-ep-webgpu")
    if "VK_DRIVER_FILES" not in os.environ:
        require(_SWIFTSHADER.exists() and ctypes.util.find_library("vulkan"), "Chromium and libvulkan1")
        os.environ["VK_DRIVER_FILES"] = str(_SWIFTSHADER)
    os.environ["ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"] = "1"


def webgpu():
    """The provider's name, once onnxruntime has it."""
    use_software_driver()
    return Provider.chosen(WEBGPU, ()).name
