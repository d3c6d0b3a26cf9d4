"""The `vllm` command. Its child processes import this too, and so get the same platform."""

import support.cpu_platform  # noqa: F401

if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main

    main()
