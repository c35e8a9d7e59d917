"""The command's entry. It imports nothing before it can catch Ctrl-C."""


def start() -> None:
    try:
        from .main import main

        main()
    except KeyboardInterrupt:
        raise SystemExit(130) from None


if __name__ == "__main__":
    start()
