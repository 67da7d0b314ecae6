#!/bin/sh
# Unpacks the newest artifact of this name, from whichever run of this branch left it. A first run finds none.
# Any other trouble is an error, since a runner that began afresh would replace its history.
set -eu
name=$1
run=$(gh api "repos/$GITHUB_REPOSITORY/actions/artifacts?name=$name&per_page=100" --jq '
    [.artifacts[] | select((.expired | not) and .workflow_run.head_branch == env.GITHUB_REF_NAME
        and .workflow_run.head_repository_id == .workflow_run.repository_id)]
    | max_by(.created_at) | .workflow_run.id // empty')
if [ -n "$run" ]; then
    gh run download "$run" --repo "$GITHUB_REPOSITORY" --name "$name"
    tar -xf "$name.tar"
fi
