#!/usr/bin/env python
"""The user's code of the recipes, also as `train.py` and `./app`. It tells the test its GPU."""

import json
import os
import socket
import threading


def train(device, *_):
    mask = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2,3")
    index = int(mask.split(",")[int(device.removeprefix("cuda:"))])
    report = {"index": index, "pid": os.getpid(), "thread": threading.get_native_id()}
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as test:
        test.connect(os.environ["RECIPE_SOCKET"])
        test.send(json.dumps(report).encode())
        test.recv(1)
    return 0.0


if __name__ == "__main__":
    train(f"cuda:{os.environ.get('LOCAL_RANK', 0)}")
