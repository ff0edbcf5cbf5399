#!/bin/sh
# Runs the command that this file is linked as, from the checkout and its .venv if there is one.
root=$(dirname "$(dirname "$(readlink -f "$0")")")
python=$root/.venv/bin/python
[ -x "$python" ] || python=python$(cat "$root/.python-version")
name=${0##*/}
[ "$name" != dia-import ] || name=dia-import_  # `import` is a keyword
PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} exec "$python" -P -c \
    "import sys; from dia_tools.cli.${name#dia-} import main; main(sys.argv[1:])" "$@"
