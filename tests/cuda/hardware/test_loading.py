"""Loading a module lazily may wait for the device, which would hide a missing event from other tests."""

import os


def test_modules_are_loaded_as_the_environment_says(real_gpu_kernel):
    real_gpu_kernel.run("""
        import torch
        from cuda.bindings import driver
        torch.cuda.init()
        status, mode = driver.cuModuleGetLoadingMode()
    """)

    wanted = os.getenv("CUDA_MODULE_LOADING", "LAZY")
    assert real_gpu_kernel.look("status.name, mode.name") == ("CUDA_SUCCESS", f"CU_MODULE_{wanted}_LOADING")
