#!/bin/sh
# Makes the repository `upstream` from the folder `ring`: five commits, of which the third breaks the test `wraps`.
set -eu
mkdir upstream
cp ring/* upstream
cd upstream
commit() { git -c user.name=example -c user.email=example@example.invalid commit --quiet --all --allow-empty --message "$1"; }

git init --quiet --initial-branch=main
git add .
commit "Add a ring buffer"
git tag v1
commit "Change nothing"
sed -i 's/% SIZE/\& (SIZE - 1)/' test_ring.c
commit "Wrap with a mask, which is faster"
commit "Change nothing again"
commit "Change nothing once more"
