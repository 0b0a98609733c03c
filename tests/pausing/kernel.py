"""A real Jupyter kernel."""

import sys
import textwrap

from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpec

from tests.support import PATIENCE


class Kernel:
    def __init__(self, folder):
        self.manager = KernelManager(transport="ipc", ip=str(folder / "k"))
        self.manager.connection_file = str(folder / "kernel.json")
        self.manager._kernel_spec = KernelSpec(
            argv=[sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        )

    def __enter__(self):
        self.manager.start_kernel()
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(PATIENCE)
        return self

    def __exit__(self, *_):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)

    def send(self, code):
        self._cell = self.client.execute(textwrap.dedent(code))

    def says(self, text):
        """Wait for the running cell to show this text on stderr, and return all that it showed."""
        shown = ""
        for kind, content in self._messages():
            if kind == "stream" and content["name"] == "stderr":
                shown += content["text"]
                if text in shown:
                    return shown
        raise AssertionError(f"the cell ended after {shown!r}")

    def result(self):
        """What the running cell prints from now to its end, or the error that ends it."""
        shown = ""
        for kind, content in self._messages():
            if kind == "stream" and content["name"] == "stdout":
                shown += content["text"]
            elif kind == "error":
                shown += f"{content['ename']}: {content['evalue']}"
        return shown.strip()

    def run(self, code):
        self.send(code)
        return self.result()

    def _messages(self):
        while True:
            message = self.client.get_iopub_msg(timeout=PATIENCE)
            if message["parent_header"].get("msg_id") == self._cell:
                if message["content"].get("execution_state") == "idle":
                    return
                yield message["msg_type"], message["content"]
