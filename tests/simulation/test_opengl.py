import pytest

from thinkworld_simulation import opengl


@pytest.fixture
def machine(monkeypatch):
    def set_up(platform, drivers, chosen):
        monkeypatch.setattr(opengl, "sys", type("Sys", (), {"platform": platform}))
        monkeypatch.setattr(opengl, "_has_egl", lambda: "egl" in drivers)
        monkeypatch.setattr(opengl, "_has_osmesa", lambda: "osmesa" in drivers)
        monkeypatch.setenv("MUJOCO_GL", chosen)

    return set_up


@pytest.mark.parametrize(
    ("platform", "drivers", "chosen", "expected"),
    [
        ("linux", ["egl", "osmesa"], "", "egl"),
        ("linux", ["osmesa"], "", "osmesa"),
        ("linux", ["egl", "osmesa"], " OSMesa", "osmesa"),
        ("linux", [], "glfw", "glfw"),
        ("darwin", [], "", "cgl"),
        ("darwin", [], "glfw", "glfw"),
        ("win32", [], "", "glfw"),
    ],
)
def test_the_back_end(machine, platform, drivers, chosen, expected):
    machine(platform, drivers, chosen)
    assert opengl.choose_backend() == expected


@pytest.mark.parametrize(
    ("drivers", "chosen", "package"),
    [([], "", "libegl1.*libosmesa6"), (["egl"], "osmesa", "libosmesa6"), (["osmesa"], "egl", "libegl1")],
)
def test_a_missing_driver_is_named(machine, drivers, chosen, package):
    machine("linux", drivers, chosen)
    with pytest.raises(OSError, match=package):
        opengl.choose_backend()
