#!/bin/sh
# Makes the repository `upstream`, with a tag for each night. One commit slows an engine down, and one breaks the other.
set -eu

mkdir upstream
cp store.py upstream
cd upstream
commit() { git -c user.name=example -c user.email=example@example.invalid commit --quiet --all --message "$1"; }
change() { sed -i "$2" store.py && commit "$1"; }

git init --quiet --initial-branch=main
git add .
commit "Add a key-value store"
git tag monday
change "Shorten the description" 's/A small key/A key/'
git tag tuesday
change "Copy values, so that callers can reuse them" 's/^import bisect/&\nimport copy/; s/\[key\] = value/[key] = copy.deepcopy(value)/'
change "Use a shorter test value" 's/"value"/"v"/'
git tag wednesday
change "Keep keys in two bytes" 's/array("L")/array("H")/'
change "Reword the description" 's/says how fast/prints its speed/'
git tag thursday
