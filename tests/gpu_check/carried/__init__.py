"""The part of the GPU check that travels in the bundle and runs on the GPU machine. See docs/gpu-check.md."""
