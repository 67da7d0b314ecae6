# Starts or stops a run's services: `start SETUP...` or `stop TEARDOWN...`. It may run on a compute node, so it needs
# only /proc, a POSIX shell, coreutils and grep, and `taskset` for a service with `cpus`.
#
# The lines before these set _own, the folder for its files, and _run_cpus. They define `each_service FUNCTION`, which
# calls that with a service's name, its name in variables, its cores, and its timeout in hundredths and in words; and
# for each service `command_NAME` and `ready_NAME`, whose arguments go before their commands.
# Names begin with `_` because setting one that the user has exported would change it for the commands.

# Records the first failure, with the end of the service's log.
fail() { # a service, and what it did
    _words=$(mktemp "$_own/failure.XXXXXX")
    { echo "service $1 $2" && tail -c 4000 "$_own/$1.log" | tail -n 20; } >"$_words"
    mv -n "$_words" "$_own/failure" 2>/dev/null
}

now() {
    read -r _now _ </proc/uptime
    _now=$((${_now%.*} * 100 + 1${_now#*.} - 100))
}

has_socket() { # a port, and a pattern for a socket's state
    grep -qsE "^ *[0-9]+: [0-9A-F]+:$(printf %04X "$1") [0-9A-F:]+ $2 " /proc/net/tcp /proc/net/tcp6 /proc/net/udp /proc/net/udp6
}

listens() {
    has_socket "$1" 0A
}

# A port is below those that the kernel hands out. It follows from a new process id, which no other run that is
# starting can have, and from the namespace of those ids. So two runs do not pick the same before either has bound it.
pick_port() {
    _namespace=$(readlink /proc/self/ns/pid | tr -cd 0-9)
    while _port=$(read -r _pid _ </proc/self/stat && echo $((10000 + (_pid + ${_namespace:-0} % 22000 * 7919) % 22000))); do
        has_socket "$_port" .. || break
    done
    echo "export OUTLAST_PORT_$2=$_port" >>"$_own/variables"
}

# Prints the CPUs in a list such as 0-2,8.
spell_out() {
    for _range in $(echo "$1" | tr , ' '); do seq "${_range%-*}" "${_range#*-}"; done
}

# On Slurm the job has cores for all its parts together. They are dealt only if the cluster confines the job to them.
deal_slurm_cpus() {
    _free=$(spell_out "$(grep Cpus_allowed_list /proc/self/status | cut -f2)") _whole= _seen=
    for _cpu in $_free; do
        _siblings=$(cat "/sys/devices/system/cpu/cpu$_cpu/topology/thread_siblings_list" 2>/dev/null || echo "$_cpu")
        case "$_seen " in *" $_siblings "*) ;; *) _seen="$_seen $_siblings" _whole="$_whole $_cpu" ;; esac
    done
    _wanted=$((_run_cpus > 0 ? _run_cpus : 1)) _of_run=$_wanted
    each_service count_cpus
    [ "$_wanted" -gt "$_of_run" ] || return 0
    [ "$(echo $_whole | wc -w)" -le "$SLURM_CPUS_ON_NODE" ] && [ "$(echo $_free | wc -w)" -ge "$_wanted" ] || return 0
    [ "$(echo $_whole | wc -w)" -lt "$_wanted" ] || _free=$_whole
    each_service take_cpus
    [ "$_run_cpus" = 0 ] || _free=$(echo $_free | cut -d' ' -f"1-$_run_cpus")
    echo "export OUTLAST_CPUS=$(echo $_free | tr ' ' ,); _pin=\"taskset -c \$OUTLAST_CPUS\"" >>"$_own/variables"
}

count_cpus() {
    _wanted=$((_wanted + $3))
}

take_cpus() {
    [ "$3" -gt 0 ] || return 0
    echo "export OUTLAST_CPUS_$2=$(echo $_free | cut -d' ' -f"1-$3" | tr ' ' ,)" >>"$_own/variables"
    _free=$(echo $_free | cut -d' ' -f"$(($3 + 1))-")
}

# Runs a service. If that ends before it is stopped, so does the run, whose client might otherwise wait for ever.
watch() {
    eval "_cpus=\${OUTLAST_CPUS_$2-}"
    if [ -n "$_cpus" ]; then _pin="taskset -c $_cpus"; fi
    "command_$2" ${_pin-} >>"$_own/$1.log" 2>&1 &
    _signalled=
    trap '_signalled=yes _woken=yes' TERM HUP
    echo $! >"$_own/$1.pid"
    while _woken=; wait $!; _status=$?; [ -n "$_woken" ]; do :; done
    if [ ! -e "$_own/over" ]; then
        _how="ended with exit status $_status" _when="during the run"
        [ "$_status" -le 128 ] || _how="was killed by SIG$(kill -l "$_status")"
        [ -e "$_own/$1.ready" ] || _when="before it was ready"
        [ "$_status" != 0 ] || _when="$_when (it must stay in the foreground)"
        [ -z "$_signalled" ] || _how="was ended with all around it," _when="as at a timeout"
        fail "$1" "$_how $_when"
    fi
    : >"$_own/$1.ended"
    [ ! -e "$_own/over" ] && read -r _run <"$_own/run" || return 0
    list_tree "$_run"
    end_tree
}

start() {
    [ ! -e "$_own/failure" ] || return 0
    : >"$_own/$1.log"
    (watch "$@") </dev/null >/dev/null 2>&1 &
    now
    _deadline=$((_now + $4)) _pause=0.01
    until [ -e "$_own/failure" ]; do
        _left=$((_deadline - _now + 1))
        if [ -s "$_own/$1.pid" ] && "ready_$2" timeout -k 1 "${_left}e-2" >"$_own/$1.ready.log" 2>&1; then
            : >"$_own/$1.ready"
            return
        fi
        now
        [ "$_now" -lt "$_deadline" ] || fail "$1" "was not ready after $5"
        [ $((_deadline - _now + 100)) -gt "$4" ] || _pause=0.1
        sleep "$_pause"
    done
    cat "$_own/$1.ready.log" 2>/dev/null
}

# Sets `_tree` to a running service's processes.
find_tree() {
    _root=
    [ -e "$_own/$1.ended" ] || [ ! -s "$_own/$1.pid" ] || read -r _root <"$_own/$1.pid"
    list_tree "$_root"
}

# Sets `_tree` to a process and all below it.
list_tree() {
    _tree= _level=$1
    while [ -n "$_level" ]; do
        _tree="$_tree $_level"
        _level=$(grep -lsE "^[0-9]+ \(.*\) . ($(echo $_level | tr ' ' '|')) " /proc/[0-9]*/stat | cut -d/ -f3)
    done
}

# Sets `_ticks` to the CPU time of `_tree` and of the children that it has waited for, and `_peak` to its largest
# process's peak memory in kB.
measure() {
    _ticks=0 _peak=0
    for _pid in $_tree; do
        { read -r _stat <"/proc/$_pid/stat"; } 2>/dev/null || continue
        set -- ${_stat##*) }
        _ticks=$((_ticks + ${12} + ${13} + ${14} + ${15}))
        set -- $(grep -s VmHWM "/proc/$_pid/status")
        [ "${2:-0}" -le "$_peak" ] || _peak=$2
    done
}

note_start() {
    find_tree "$1"
    measure
    echo "$_ticks" $_tree >"$_own/$1.start"
}

# A process that is ending, or has ended, has no arguments left.
lives() {
    grep -qas . "/proc/$1/cmdline"
}

note_end() {
    [ -e "$_own/$1.start" ] && read -r _before _first <"$_own/$1.start" || return 0
    find_tree "$1"
    measure
    echo "{\"cpu_time\": $((_ticks > _before ? _ticks - _before : 0))e-2, \"peak_memory\": $((_peak * 1024))}" >"$_own/$1.json"
    # A client may see its connection close, and end, before the service's death has been passed on.
    for _pid in $_first; do
        ! lives "$_pid" || continue
        for _ in 1 2 3 4 5; do [ -e "$_own/$1.ended" ] || sleep 0.04; done
        break
    done
    read -r _pid <"$_own/$1.pid"
    if ! lives "$_pid"; then
        for _ in $(seq 100); do [ -e "$_own/$1.ended" ] || sleep 0.05; done
        fail "$1" "ended during the run"
    fi
}

end_tree() {
    [ -n "$_tree" ] || return 0
    kill -s TERM $_tree 2>/dev/null
    now
    _deadline=$((_now + 300))
    for _pid in $_tree; do
        while lives "$_pid" && now && [ "$_now" -lt "$_deadline" ]; do sleep 0.01; done
        ! lives "$_pid" || kill -s KILL "$_pid"
    done
}

# The last to start is the first to stop.
stack_stop() {
    _to_stop="$1 $_to_stop"
}

_mode=$1 _exit=0
shift
if [ "$_mode" = start ]; then
    # A job that was requeued finds the files of its earlier start.
    rm -rf "$_own" && mkdir "$_own" || exit
    each_service pick_port
    [ -z "${OUTLAST_SLURM_TOKEN-}" ] || deal_slurm_cpus
    . "$_own/variables"
    each_service start
    [ ! -e "$_own/failure" ] || exit 1
    [ $# = 0 ] || "$@" || exit
    each_service note_start
else
    . "$_own/variables"
    each_service note_end
    : >"$_own/over"
    [ $# = 0 ] || "$@" || _exit=$?
    _to_stop=
    each_service stack_stop
    for _name in $_to_stop; do find_tree "$_name" && end_tree; done
    [ ! -e "$_own/failure" ] || { cat "$_own/failure" && _exit=1; }
fi
exit "$_exit"
