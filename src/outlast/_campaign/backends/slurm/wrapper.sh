#!/bin/sh
# The batch script of every job. It runs on a compute node, and needs only a POSIX shell and coreutils.
#
# $1 is how the paths of this attempt's files begin. $1.sh sets _token, _log, _workdir and _limit, and
# makes "$@" the command's environment and arguments. The exit status is 0 only after a recorded pass.
# Names begin with `_` because setting one that the user has exported would change it for the command.

_base=$1
_not_run=125

# The runner removes this file when it gives a job up, so that the job cannot run later behind its back.
for _pause in 1 2 4 8 none; do
    [ -r "$_base.sh" ] && break
    [ "$_pause" = none ] && exit $_not_run
    sleep "$_pause"
    ls -a "${_base%/*}" # makes NFS ask its server again
done
. "$_base.sh"

# An sbatch that seemed to fail may have left this job a twin. Only the first to get here runs the command;
# requeued by an administrator, that one runs it again.
_claim=$_base.claim
(set -C && echo "$SLURM_JOB_ID" >"$_claim") || [ "$(cat "$_claim")" = "$SLURM_JOB_ID" ] || exit $_not_run
rm -f "$_base.result"
: >"$_log"

# Appends its arguments' process ids to `_found`: each is /proc/PID/environ.
add_pids() {
    for _file; do
        _file=${_file#/proc/}
        _found="$_found ${_file%/environ}"
    done
}

# Sends a signal to all that the command started, and fails if nothing is left. Where Slurm tracks
# processes without cgroups, those that left the command's process group are known only by their environment.
signal_all() {
    _found=
    add_pids $(grep -lzx "SLURM_JOB_ID=$SLURM_JOB_ID" /dev/null \
        $(grep -lzx "OUTLAST_SLURM_TOKEN=$_token" /proc/[0-9]*/environ </dev/null))
    [ -z "$_found" ] || kill -s "$1" $_found
    kill -s "$1" -- "-$_group" || [ -n "$_found" ]
}

end_all() {
    signal_all TERM || return 0
    _tenths=25
    while [ "$_tenths" -gt 0 ] && sleep 0.1; do
        signal_all 0 || return 0
        _tenths=$((_tenths - 1))
    done
    for _ in 1 2 3; do signal_all KILL || break; done
}

# Output goes through a pipe, where the file system has them. Were the command given the log itself,
# `echo > /dev/stderr` would open that afresh and empty it.
begin_log() {
    _output=$_base.pipe
    rm -f "$_output"
    mkfifo "$_output" || { _output=$_log; return; }
    (trap '' TERM HUP; exec cat) <"$_output" >>"$_log" &
    _copier=$!
}

# Fails unless the log is whole. A process that has escaped may hold the pipe open, and is not waited for.
end_log() {
    [ -n "$_copier" ] || return 0
    : 3<>"$_output" # in case the command was ended before it had opened it
    rm -f "$_output"
    # `wc` waits for a file system that has stalled, and with it the copier.
    timeout 0 /bin/sh -c 'sleep 5; wc -c <"$2"; sleep 5; kill -s USR1 "$1"' timer "$_copier" "$_log" &
    _timer=$!
    wait_for "$_copier"
    _copied=$? _copier=
    kill -s KILL -- "$_timer" "-$_timer"
    [ "$_copied" = 0 ] || [ "$(kill -l "$_copied")" = USR1 ]
}

# Like `wait`, but not cut short by SIGCONT.
wait_for() {
    while _interrupted=; wait "$1"; _waited=$?; [ -n "$_interrupted" ] && [ "$_waited" -gt 128 ]; do
        [ -z "$_expired" ] || [ "$1" != "$_group" ] || break
    done
    return "$_waited"
}

# To end a job Slurm sends SIGCONT to all its processes, then SIGTERM. Such a job must leave no result,
# whatever its command makes of the signal.
_group= _timer= _copier= _continued= _expired=
trap '_continued=yes _interrupted=yes' CONT
trap 'trap "" TERM; rm -f "$_base.result"; [ -z "$_group" ] || end_all; end_log; exit 143' TERM INT HUP
trap '_expired=yes' ALRM

_start=$(date +%s.%N)
if cd -- "$_workdir" 2>>"$_log"; then
    begin_log
    # `timeout 0` sets no limit. It is the one way in coreutils to start a process group, with SIGINT not
    # ignored. Its own limit would not reach detached processes, and reads like an exit status of 124.
    # The inner shell reads the command again, which keeps its environment out of `ps`.
    OUTLAST_SLURM_TOKEN=$_token timeout 0 /bin/sh -c '. "$1" && exec env -- "$@"' job "$_base.sh" \
        </dev/null >>"$_output" 2>&1 &
    _group=$!
    if [ -n "$_limit" ]; then
        timeout 0 /bin/sh -c 'sleep "$1" && while kill -s ALRM "$2"; do sleep 1; done' timer "$_limit" $$ &
        _timer=$!
    fi
    [ -n "$_expired" ] || wait_for "$_group"
    _status=$?
    if [ -n "$_expired" ]; then _outcome=timeout _status=124; else _outcome=$_status; fi
    _end=$(date +%s.%N)
    [ -z "$_timer" ] || kill -s KILL -- "$_timer" "-$_timer"
    end_all
    end_log || exit $_not_run
else
    _outcome=no-workdir _status=$_not_run _end=$_start
fi

# The command may have had its SIGTERM before this shell: give ours time to arrive.
[ -z "$_continued" ] || { sleep 2 & wait "$!"; }

echo "$_token $SLURM_JOB_ID $_outcome $_start $_end $(wc -c <"$_log") end" >"$_base.partial" &&
    mv -f "$_base.partial" "$_base.result" || exit $_not_run
exit "$_status"
