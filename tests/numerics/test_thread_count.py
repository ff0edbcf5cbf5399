from dia_tools.core.threads import get_default_thread_count


def test_get_default_thread_count_returns_smallest_limit(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.delenv("SLURM_CPUS_PER_TASK", raising=False)
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "16")
    monkeypatch.setenv("OMP_NUM_THREADS", "32,2")
    assert get_default_thread_count() == 16
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "48")
    assert get_default_thread_count() == 32
