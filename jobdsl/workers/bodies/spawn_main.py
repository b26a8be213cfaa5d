"""The module that multiprocessing runs as `__mp_main__` in a child that a body spawns. See `main_module`."""

from jobdsl.workers.bodies import main_module

if __name__ == "__mp_main__":
    globals().pop("main_module", main_module).initialize_from_parent(globals())
