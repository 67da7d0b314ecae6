#!/bin/sh
# The batch script of every job. It runs on a compute node, and needs only a POSIX shell and coreutils.
#
# $1 is how the paths of this attempt's files begin. $1.sh sets _token, _log, _setup_log, _workdir, _run_timer,
# _aside_timer and _parts, and makes "$@" the environment and arguments of $_part: setup, run or teardown. The exit
# status is 0 only after a recorded pass.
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

# Appends its arguments' process ids to `_found`: each is a file in /proc/PID.
add_pids() {
    for _file; do
        _file=${_file#/proc/}
        _found="$_found ${_file%/*}"
    done
}

# Sends a signal to all that the command started, and fails if nothing is left. Where Slurm tracks
# processes without cgroups, those that left the command's process group are known only by their environment.
signal_all() {
    _found=
    add_pids $(grep -lzx "SLURM_JOB_ID=$SLURM_JOB_ID" /dev/null \
        $(grep -lzx "OUTLAST_SLURM_TOKEN=$_token" /proc/[0-9]*/environ </dev/null))
    [ -z "$_found" ] || kill -s "$1" $_found
    for _each in $_groups; do
        ! kill -s "$1" -- "-$_each" || _found=yes
    done
    [ -n "$_found" ]
}

# Sets `_servers` to the processes that `setup`, which has just ended, left running.
find_servers() {
    _found=
    add_pids $(grep -lzx "OUTLAST_SLURM_TOKEN=$_token" /proc/[0-9]*/environ </dev/null) \
        $(grep -lE "^[0-9]+ \(.*\) . [0-9]+ $_group " /proc/[0-9]*/stat </dev/null)
    _servers=$_found
    any_server_lives || _servers=
}

# They are not this shell's children, so how one has ended cannot be known. One that is ending has no arguments left.
any_server_lives() {
    for _each in $_servers; do
        ! grep -qa . "/proc/$_each/cmdline" || return 0
    done
    return 1
}

# Prints what the command's processes are doing, with their stacks if py-spy is on the node's PATH.
describe_processes() {
    _found=
    add_pids $(grep -lzx "OUTLAST_SLURM_TOKEN=$_token" /proc/[0-9]*/environ </dev/null)
    printf '\noutlast: the time limit has passed.\nProcesses:\n'
    for _each in $_found; do
        read -r _value <"/proc/$_each/stat" || continue
        set -- ${_value##*) }
        _value=$(timeout 1 head -c 300 "/proc/$_each/cmdline" | tr -c '[:print:]' ' ')
        printf '  %s below %s, state %s in %s: %s\n' "$_each" "$2" "$1" "$(cat "/proc/$_each/wchan")" "$_value"
    done
    command -v py-spy >/dev/null || return 0
    timeout 10 /bin/sh -c 'for each; do py-spy dump --native --pid "$each"; done' dump $_found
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
begin_log() { # a pipe, and its log
    _output=$1 _copier=
    rm -f "$1"
    : >"$2"
    mkfifo "$1" || { _output=$2; return; }
    (trap '' TERM HUP; exec cat) <"$1" >>"$2" &
    _copier=$!
}

# Fails unless the log is whole. A process that has escaped may hold the pipe open, and is not waited for.
end_log() { # a copier, its pipe and its log
    [ -n "$1" ] && [ -p "$2" ] || return 0
    : 3<>"$2" # in case the command was ended before it had opened it
    rm -f "$2"
    # `wc` waits for a file system that has stalled, and with it the copier.
    timeout 0 /bin/sh -c 'sleep 5; wc -c <"$2"; sleep 5; kill -s USR1 "$1"' timer "$1" "$3" &
    _timer=$!
    wait_for "$1"
    _copied=$?
    kill -s KILL -- "$_timer" "-$_timer"
    [ "$_copied" = 0 ] || [ "$(kill -l "$_copied")" = USR1 ]
}

end_logs() {
    exec 4>&-
    end_log "$_aside_copier" "$_aside" "$_setup_log"
    end_log "$_copier" "$_output" "$_log"
}

# Like `wait`, but not cut short by SIGCONT.
wait_for() {
    while _interrupted=; wait "$1"; _waited=$?; [ -n "$_interrupted" ] && [ "$_waited" -gt 128 ]; do
        [ -z "$_expired" ] || [ "$1" != "$_group" ] || break
    done
    return "$_waited"
}

# The OOM killer's victims on this node. Where Slurm confines a job's memory, the job's state says so too.
count_oom_kills() {
    grep '^oom_kill ' /proc/vmstat
}

# Runs $_part with its output to $1, and sets _status, _outcome, _start and _end. Further arguments go before it.
run_part() {
    _to=$1 _expired= _timer=
    shift
    _start=$(date +%s.%N)
    # `timeout 0` sets no limit. It is the one way in coreutils to start a process group, with SIGINT not
    # ignored. Its own limit would not reach detached processes, and reads like an exit status of 124.
    # The inner shell reads the command again, which keeps its environment out of `ps`.
    OUTLAST_SLURM_TOKEN=$_token timeout 0 "$@" /bin/sh -c '_part=$2; . "$1" && exec env -- "$@"' \
        job "$_base.sh" "$_part" </dev/null >>"$_to" 2>&1 4>&- &
    _group=$! _groups="$_groups $!"
    if [ "$_part" = run ]; then _steps=$_run_timer; else _steps=$_aside_timer; fi
    if [ -n "$_steps" ]; then
        # In steps, since one `sleep` would go on counting while Slurm keeps the job suspended.
        timeout 0 /bin/sh -c 'left=$1; while [ "$left" -gt 0 ]; do sleep "$2" || exit; left=$((left - 1)); done
            while kill -s ALRM "$3"; do sleep 1; done' timer $_steps $$ 4>&- &
        _timer=$!
    fi
    [ -n "$_expired" ] || wait_for "$_group"
    _status=$?
    if [ -n "$_expired" ]; then _outcome=timeout _status=124; else _outcome=$_status; fi
    _end=$(date +%s.%N)
    [ -z "$_timer" ] || kill -s KILL -- "$_timer" "-$_timer"
    [ "$_outcome" = timeout ] || return 0
    # Opened for reading too, or a pipe whose copier has gone would hold this shell up.
    if [ -p "$_to" ]; then describe_processes 1<>"$_to"; else describe_processes >>"$_to"; fi 2>/dev/null
    end_all
}

# A shell knows the CPU time of its children to a hundredth of a second. Their memory takes GNU time, which
# must sit out a SIGTERM that the command sends to its own process group.
run_measured() {
    set -- env --ignore-signal=TERM time -o "$_base.peak" -f %M env --default-signal=TERM
    "$@" true || set --
    times >"$_base.times"
    run_part "$_output" "$@"
    times >>"$_base.times"
}

# What the runner records of this node, as lines of a name and a value.
describe_node() {
    read -r _value </proc/sys/kernel/hostname && echo "host $_value"
    read -r _value </proc/sys/kernel/osrelease && echo "kernel $_value"
    read -r _value _ </proc/loadavg && echo "load $_value"
    read -r _value </sys/devices/system/cpu/cpu0/cpufreq/scaling_governor && echo "governor $_value"
    while IFS=: read -r _name _value; do
        case $_name in "model name"?* | "CPU part"?* | cpu[!\ a-z]*) echo "cpu $_value" && break ;; esac
    done </proc/cpuinfo
}

describe_usage() {
    { read -r _; read -r _before; read -r _; read -r _value; } <"$_base.times" && echo "times $_before $_value"
    while read -r _value; do echo "peak $_value"; done <"$_base.peak"
    rm -f "$_base.times" "$_base.peak"
}

# To end a job Slurm sends SIGCONT to all its processes, then SIGTERM. Such a job must leave no result,
# whatever its command makes of the signal.
_group= _groups= _timer= _copier= _aside= _aside_copier= _continued= _expired= _failed= _oom= _servers=
trap '_continued=yes _interrupted=yes' CONT
trap 'trap "" TERM; rm -f "$_base.result"; [ -z "$_group" ] || end_all; end_logs; exit 143' TERM INT HUP
trap '_expired=yes' ALRM

_node=$(describe_node)
if cd -- "$_workdir" 2>>"$_log"; then
    if [ -n "$_setup_log" ]; then
        begin_log "$_base.setup-pipe" "$_setup_log"
        _aside=$_output _aside_copier=$_copier
    fi
    begin_log "$_base.pipe" "$_log"
    [ -z "$_aside" ] || exec 4>>"$_aside" # or its copier would leave before the teardown
    for _part in ${_parts:-run}; do
        _oom_kills=$(count_oom_kills)
        case $_part$_failed in
        run) run_measured ;;
        run*) continue ;;
        *) run_part "$_aside" ;;
        esac
        if [ -z "$_failed" ] && { [ "$_part" = run ] || [ "$_status" != 0 ]; }; then
            _result="$_outcome $_start $_end" _exit=$_status
            [ "$_status" = 0 ] || _failed=$_part
            [ "$_status" != 137 ] || [ "$(count_oom_kills)" = "$_oom_kills" ] || _oom=yes
        fi
        case $_part$_failed in
        setup) find_servers ;;
        run) [ -z "$_servers" ] || any_server_lives || _result="no-server $_start $_end" _exit=1 _failed=setup ;;
        esac
    done
    end_all
    end_logs || exit $_not_run
else
    _result="no-workdir 0 0" _exit=$_not_run
fi

# The command may have had its SIGTERM before this shell: give ours time to arrive.
[ -z "$_continued" ] || { sleep 2 & wait "$!"; }

printf '%s\n' "$_token $SLURM_JOB_ID $_result $(wc -c <"$_log") end" "failed $_failed" "oom $_oom" "$_node" \
    "$(describe_usage)" end >"$_base.partial" && mv -f "$_base.partial" "$_base.result" || exit $_not_run
exit "$_exit"
