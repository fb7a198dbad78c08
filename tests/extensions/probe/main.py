from tenure.extensions.author import command, serve

IMPORTS = "import os, signal, socket, subprocess, tempfile, time; from pathlib import Path"


def urlopen(url, timeout):
    import urllib.request

    return urllib.request.urlopen(url, timeout=timeout)


def error_of(statement, catch):
    try:
        exec(f"{IMPORTS}\n{statement}", {"urlopen": urlopen, "__file__": __file__})
    except (OSError, AssertionError) as error:
        if not catch:
            raise
        return type(error).__name__
    return None


@command
def look(statements, catch):
    return [error_of(statement, catch) for statement in statements]


@command
def change(statements, catch):
    return look(statements, catch)


if __name__ == "__main__":
    serve()
