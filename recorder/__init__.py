"""Record a live vLLM server.

The engine writes its events to shared memory. A second process, the packer, stores them within a disk budget. A third,
the follower, replays them as they come, to check each step and take checkpoints without stopping the server.
"""
