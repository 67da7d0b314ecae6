#!/bin/sh
# The batch script of every job. It runs on a compute node, and needs only a POSIX shell and coreutils.
#
# $1 is how the paths of this attempt's files begin. $1.sh sets token, log, workdir and limit, and
# makes "$@" the command's environment and arguments. The exit status is 0 only after a recorded pass.

base=$1
NOT_RUN=125

# The runner removes this file when it gives a job up, so that the job cannot run later behind its back.
for pause in 1 2 4 8 none; do
    [ -r "$base.sh" ] && break
    [ "$pause" = none ] && exit $NOT_RUN
    sleep "$pause"
    ls -a "${base%/*}" # makes NFS ask its server again
done
. "$base.sh"

# An sbatch that seemed to fail may have left this job a twin. Only the first to get here runs the command;
# requeued by an administrator, that one runs it again.
claim=$base.claim
(set -C && echo "$SLURM_JOB_ID" >"$claim") || [ "$(cat "$claim")" = "$SLURM_JOB_ID" ] || exit $NOT_RUN
rm -f "$base.result"
: >"$log"

# Appends its arguments' process ids to `found`: each is /proc/PID/environ.
add_pids() {
    for file; do
        file=${file#/proc/}
        found="$found ${file%/environ}"
    done
}

# Sends a signal to all that the command started, and fails if nothing is left. Where Slurm tracks
# processes without cgroups, those that left the command's process group are known only by their environment.
signal_all() {
    found=
    add_pids $(grep -lzx "SLURM_JOB_ID=$SLURM_JOB_ID" /dev/null \
        $(grep -lzx "OUTLAST_SLURM_TOKEN=$token" /proc/[0-9]*/environ </dev/null))
    [ -z "$found" ] || kill -s "$1" $found
    kill -s "$1" -- "-$group" || [ -n "$found" ]
}

end_all() {
    signal_all TERM || return 0
    tenths=25
    while [ "$tenths" -gt 0 ] && sleep 0.1; do
        signal_all 0 || return 0
        tenths=$((tenths - 1))
    done
    for _ in 1 2 3; do signal_all KILL || break; done
}

# To end a job Slurm sends SIGCONT to all its processes, then SIGTERM. Such a job must leave no result,
# whatever its command makes of the signal.
group= timer= continued= expired=
trap 'continued=yes interrupted=yes' CONT
trap 'trap "" TERM; rm -f "$base.result"; [ -z "$group" ] || end_all; exit 143' TERM INT HUP
trap 'expired=yes' ALRM

start=$(date +%s.%N)
if cd -- "$workdir" 2>>"$log"; then
    # `timeout 0` sets no limit. It is the one way in coreutils to start a process group, with SIGINT not
    # ignored. Its own limit would not reach detached processes, and reads like an exit status of 124.
    timeout 0 env -- "OUTLAST_SLURM_TOKEN=$token" "$@" </dev/null >>"$log" 2>&1 &
    group=$!
    if [ -n "$limit" ]; then
        timeout 0 /bin/sh -c 'sleep "$1" && while kill -s ALRM "$2"; do sleep 1; done' timer "$limit" $$ &
        timer=$!
    fi
    while [ -z "$expired" ]; do
        interrupted=
        wait "$group"
        status=$?
        [ -n "$interrupted" ] && [ "$status" -gt 128 ] || break
    done
    if [ -n "$expired" ]; then outcome=timeout status=124; else outcome=$status; fi
    end=$(date +%s.%N)
    [ -z "$timer" ] || kill -s KILL -- "$timer" "-$timer"
    end_all
else
    outcome=no-workdir status=$NOT_RUN end=$start
fi

# The command may have had its SIGTERM before this shell: give ours time to arrive.
[ -z "$continued" ] || { sleep 2 & wait "$!"; }

echo "$token $SLURM_JOB_ID $outcome $start $end $(wc -c <"$log") end" >"$base.partial" &&
    mv -f "$base.partial" "$base.result" || exit $NOT_RUN
exit "$status"
