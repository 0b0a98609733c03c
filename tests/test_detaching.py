from tests.support import output, python


def test_a_helper_can_import_what_another_thread_was_importing_as_it_was_forked(tmp_path):
    (tmp_path / "slow.py").write_text("import __main__\n__main__.hold_up()\nWHOLE = b'whole'\n")
    code = """
        import os, signal, threading
        from gpuselect._base.helpers import detach

        parent, is_importing = os.getpid(), threading.Event()

        def hold_up():
            if os.getpid() == parent:
                is_importing.set()
                threading.Event().wait()

        def serve():
            signal.alarm(30)
            os.write(its_end, __import__("slow").WHOLE)

        threading.Thread(target=__import__, args=["slow"], daemon=True).start()
        is_importing.wait()
        pipe, its_end = os.pipe()
        detach("helper", serve, [its_end])
        os.close(its_end)
        print(os.read(pipe, 5).decode())
    """
    assert output(python(code, PYTHONPATH=tmp_path)) == "whole"
