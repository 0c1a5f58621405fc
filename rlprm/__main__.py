import sys

from rlprm.cli import main

if __name__ == "__main__":
    arguments = sys.argv[1:]
    # `accelerate launch -m rlprm recipe.yaml` needs no command.
    main(["train", *arguments] if arguments and arguments[0].endswith((".yaml", ".yml")) else arguments)
