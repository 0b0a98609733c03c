"""Two processes that make the claims folder at once end up in the same one."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

from gpuselect._store import folder
from gpuselect._store.folder import Folder
from tests.support import PATIENCE


def test_a_folder_that_has_just_been_made_is_not_replaced(claims_dir, monkeypatch):
    path, rename, rivals = str(claims_dir / "new"), os.rename, []
    claims_dir.mkdir(exist_ok=True)
    has_done_all_it_can, is_renamed = threading.Event(), threading.Event()

    def sleep(_):
        has_done_all_it_can.set()
        is_renamed.wait(PATIENCE)

    def let_a_rival_go_first(draft, target):
        monkeypatch.setattr(os, "rename", rename)
        rivals.append(threads.submit(Folder, path, create=True))
        rivals[0].add_done_callback(lambda _: has_done_all_it_can.set())
        has_done_all_it_can.wait(PATIENCE)
        rename(draft, target)
        is_renamed.set()

    monkeypatch.setattr(folder.time, "sleep", sleep)
    monkeypatch.setattr(os, "rename", let_a_rival_go_first)
    with (
        ThreadPoolExecutor() as threads,
        Folder(path, create=True) as ours,
        rivals[0].result() as theirs,
    ):
        assert ours.identity == theirs.identity
