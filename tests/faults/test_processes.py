"""Processes that start together, load data, are interrupted, run out of memory, and end."""

import signal
import sys

import pytest

from tests.faults.program import run_program
from tests.fresh import run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork, signals and /proc")


def test_eight_cold_processes_at_once(tmp_path):
    run_program(
        tmp_path,
        """
        import multiprocessing
        from halfwise._backends.cpu.jit import compiler

        def work():
            start.wait()
            jobs.check(["indexed sum"])

        context = multiprocessing.get_context("fork")
        start, children = context.Barrier(8), [context.Process(target=work) for _ in range(8)]
        jobs.run("indexed sum")  # without halfwise, so that PyTorch's late imports happen only once
        hw.enable()
        for child in children:
            child.start()
        for child in children:
            child.join()
        assert [child.exitcode for child in children] == [0] * 8
        compiler.compile_module = None
        jobs.check(["indexed sum"])
        """,
        HALFWISE_CACHE_DIR=tmp_path / "cache",
    )
    assert len(list((tmp_path / "cache").iterdir())) == 1


def test_data_loader_workers_and_then_exit_while_enabled(tmp_path):
    finished = run_program(
        tmp_path,
        """
        import atexit

        def in_worker(name):
            assert hw.is_enabled()
            torch.set_num_threads(2)
            return name, jobs.run(name)

        def enable(worker):
            hw.enable()

        def at_exit():
            jobs.check(["layer norm"], torch.bfloat16)
            print("exit handler")

        if __name__ == "__main__":
            atexit.register(at_exit)
            torch.set_num_threads(3)
            hw.enable()
            jobs.check()
            for context, workers, start in (("fork", 2, None), ("spawn", 1, enable)):
                loader = torch.utils.data.DataLoader(
                    list(jobs.JOBS), None, num_workers=workers, collate_fn=in_worker, timeout=300,
                    worker_init_fn=start, multiprocessing_context=context,
                )
                for name, results in loader:
                    jobs.assert_right(name, results)
        """,
        PYTHONUNBUFFERED=1,
    )
    assert finished.stdout == "exit handler\n"
    assert "Error" not in finished.stderr


def test_the_last_exit_handler_is_served_and_a_later_destructor_does_no_harm():
    finished = run_python(
        """
        import atexit, os
        atexit.register(lambda: print(hw.is_enabled(), long_sum(), hw.matmul(a, a).max().item(), flush=True))
        import torch, halfwise as hw

        a = torch.ones(40, 40).half()

        def long_sum():
            ones = torch.ones(2000).bfloat16()
            return ones.new_zeros(1).index_add(0, torch.zeros(2000).long(), ones).item()

        class Survivor:
            def __del__(self, a=a, write=os.write, is_enabled=hw.is_enabled, ours=hw.special.i0):
                write(1, b"%d %d " % (is_enabled(), (a @ a).max().item()))
                for x in (a, a.to("meta")):
                    try:
                        ours(x)
                    except RuntimeError as error:
                        write(1, str(error).encode())

        def unfinished():
            with hw.precision.mode("float16"):
                yield

        survivor, generator = Survivor(), unfinished()
        next(generator)
        hw.enable()
        """
    )
    assert finished.stderr == ""
    assert finished.stdout.startswith("True 2000.0 40.0\n0 40 halfwise: its operators cannot run")
    assert finished.stdout.count("cannot run") == 2


def test_a_destructor_that_outlives_halfwises_modules_can_use_pytorch():
    """The mode leaves its dispatch key on, so every operator needs the fallback that halfwise registered."""
    finished = run_python(
        """
        import os, torch, halfwise as hw

        class Survivor:
            def __del__(self, a=torch.ones(4), write=os.write):
                write(1, b"%d" % (a + a).max().item())

        torch.survivor = Survivor()
        hw.precision.mode("cuda-autocast-float16").__enter__()
        """
    )
    assert (finished.stdout, finished.stderr) == ("2", "")


def test_a_table_needs_no_second_pool_of_threads(tmp_path):
    """OpenMP ends the process if it cannot start one."""
    finished = run_program(
        tmp_path,
        """
        import resource

        torch.set_num_threads(16)
        x = torch.ones(1 << 20).half()
        hw.special.i0(x), x.tanh()  # the kernel is loaded, and this thread's pool is running
        hw.enable()
        for spare in (4, 48):
            used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + (spare << 20), -1))
            try:
                print(x.tanh()[0].item(), torch.get_num_threads())
            except MemoryError as error:
                print(error)
        """,
    )
    refusal, result = finished.stdout.splitlines()
    assert "a thread to compute a table needs 16 MiB" in refusal
    assert result == "0.76171875 16"


def test_ctrl_c_in_the_first_enable_in_a_long_run_and_in_building_a_table(tmp_path):
    finished = run_program(
        tmp_path,
        """
        import signal, threading
        from halfwise._accelerate import table

        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits none
        main = threading.get_ident()

        def ctrl_c():
            signal.pthread_kill(main, signal.SIGINT)

        def interrupted(work):
            try:
                work()
            except KeyboardInterrupt:
                return True

        install = table.install
        table.install = lambda: (ctrl_c(), install(), print("registered"))
        assert interrupted(hw.enable) and not hw.is_enabled()

        def long_run(delay):
            with hw.enable():
                threading.Timer(delay, ctrl_c).start()
                while True:
                    jobs.run("product"), jobs.run("attention"), jobs.run("lstm")

        with hw.enable():
            jobs.check(["product", "attention", "lstm"])
        for turn in range(20):
            assert interrupted(lambda: long_run(0.05 + turn / 997)) and not hw.is_enabled()
        with hw.enable():
            jobs.check(["product", "attention", "lstm"])
        print("right")

        def slow(x):
            if len(x) >= 1 << 16:
                ctrl_c()
                for _ in range(1000):
                    x.sin()
            return x.sin()

        hw.tabulate(slow)(torch.ones(3).half())
        """,
        expect=-signal.SIGINT,
    )
    assert finished.stdout == "registered\nright\n"
    assert finished.stderr.endswith("KeyboardInterrupt\n")


def test_memory_runs_out(tmp_path):
    """Each cap is tried in a child that has yet to compile, and that must work once the cap is lifted."""
    finished = run_program(
        tmp_path,
        """
        import multiprocessing, resource

        def capped(limit, field, spare, work):
            pages = int(open("/proc/self/statm").read().split()[field])
            before = resource.getrlimit(limit)
            resource.setrlimit(limit, (pages * resource.getpagesize() + (spare << 20), before[1]))
            try:
                work()
            except (MemoryError, RuntimeError) as error:
                assert "first use needs 128 MiB" in str(error) or "allocate memory" in str(error), error
                print(type(error).__name__, flush=True)
            else:
                print("done", flush=True)
            resource.setrlimit(limit, before)

        def product():
            assert (a @ a).eq(40).all()

        def child(*cap):
            os.environ["HALFWISE_CACHE_DIR"] += repr(cap)
            capped(*cap, product)
            product()

        torch.set_num_threads(1)
        hw.enable()
        a = torch.ones(40, 40).half()
        address_space, data = (resource.RLIMIT_AS, 0), (resource.RLIMIT_DATA, 5)
        for cap in ((*address_space, 8), (*data, 8), (*address_space, 140)):  # LLVM aborts at about 8 MiB
            process = multiprocessing.get_context("fork").Process(target=child, args=cap)
            process.start()
            process.join()
            assert process.exitcode == 0
        column = a[:1, :1].expand(1 << 15, 1)
        capped(*address_space, 200, lambda: column @ column.T)
        """,
        HALFWISE_CACHE_DIR=tmp_path / "cache",
    )
    assert finished.stdout.split() == [*["MemoryError"] * 2, "done", "RuntimeError"]
