"""RL training of reasoning models with process rewards. `__init__.pyi` lists the public API, which loads on use."""

import sys

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__.append("launch")


def launch(recipe: str) -> None:
    """Run the recipe that is being executed as a script, as `accelerate launch recipe.yaml` does, and exit."""
    if sys._getframe(1).f_globals["__name__"] != "__main__":  # a spawned child is importing the file again
        return
    from rlprm.cli import main

    main(["train", recipe, *sys.argv[1:]])
    sys.exit()
