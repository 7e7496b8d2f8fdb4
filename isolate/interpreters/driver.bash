# The driver for bash: see inside.py for the descriptors. The loop that calls these is in languages.py.
#
# A script ends at `exit`, at a failure under `set -e`, and at an interrupt. Here those end only the cell: a
# DEBUG trap skips what is left of it, and leaves each function and loop that it is in.

# A cell gets these by redirection, so bash puts them back after `exec >file`, and `set -x` shows none of ours.
exec 244>&1 245>&2 246<&0 247</dev/null >&241 2>/dev/null

__isolate_status=0 __isolate_last=0 __isolate_stopped= __isolate_options=
__isolate_leave='if [[ ${BASH_SOURCE-} ]]; then builtin return 1
else builtin trap - DEBUG; ! builtin continue 9999; fi'
# An interrupt that comes in one of these functions is let pass. The agent repeats it if need be.
__isolate_interrupted="{ [[ \${FUNCNAME-} == __isolate_* ]] || { __isolate_stop 130; $__isolate_leave; }; } 2>&-"

__isolate_stop() {
    [[ ! $__isolate_stopped ]] || builtin return 0
    __isolate_stopped=1 __isolate_status=$1 __isolate_options=${2-$-}
    builtin set +e
    builtin shopt -s extdebug
    builtin trap "{ $__isolate_leave; } 2>&-" DEBUG
}

# Whether a failure is to end the cell. A subshell ends as it would anywhere.
__isolate_is_fatal() {
    __isolate_failure=$?
    [[ $BASHPID == "$$" && ($- == *e* || $__isolate_stopped) ]]
}

exit() {
    { builtin local __isolate_code=${1-$?} __isolate_flags=$-; builtin set +x; } 2>&-
    [[ $BASHPID == "$$" ]] || builtin exit "$__isolate_code"
    if [[ ! $__isolate_code =~ ^[-+]?[0-9]+$ ]]; then
        builtin echo "bash: exit: $__isolate_code: numeric argument required" >&2
        __isolate_code=2
    fi
    __isolate_stop "$((${__isolate_code%%[0-9]*}10#${__isolate_code#[-+]} & 255))" "$__isolate_flags"
    builtin return 1
}

__isolate_next() {
    builtin local IFS= TMOUT= __isolate_variables
    builtin read -rn1 -u 240 __isolate_input || builtin exit 0
    builtin read -rd '' -u 242 __isolate_code
    builtin export -n __isolate_code
    __isolate_env=
    if ((__isolate_input & 2)); then
        builtin read -rd '' -u 242 __isolate_variables
        builtin read -rd '' -u 242 __isolate_env
        builtin eval "$__isolate_variables" 2>&245 || :
    fi
    __isolate_input=$((__isolate_input & 1 ? 246 : 247))
    builtin trap "$__isolate_interrupted" INT
}

# So that `$?` is the last cell's.
__isolate_resume() {
    builtin return "$__isolate_status"
}

__isolate_answer() {
    builtin trap '' INT
    if [[ $__isolate_stopped ]]; then
        builtin shopt -u extdebug
        builtin set "-E${__isolate_options//[^exT]/}"
        __isolate_stopped=
    else
        __isolate_status=$__isolate_last
    fi
    builtin printf '\0%d 0\n' "$__isolate_status"
}

# Bash cannot be kept from exiting at some errors, such as an unset variable under `set -u`. So it becomes a
# new bash, which reads its state in place of this driver. That one knows nothing of the background jobs.
__isolate_start_again() {
    [[ $__isolate_status != 0 && $BASHPID == "$$" ]] || builtin return 0
    __isolate_stopped=1 __isolate_options=$-
    builtin set +e
    __isolate_from=243 builtin exec -a bash "$BASH" -c "$BASH_EXECUTION_STRING" \
        243<<<"$(__isolate_print_state "$@")" >&241 2>/dev/null
}

__isolate_print_state() {
    builtin echo 'builtin shopt -s extglob'
    builtin declare -f
    builtin compgen -v | while IFS= builtin read -r __isolate_state; do
        case $__isolate_state in
            BASH* | COMP_* | EPOCH* | DIRSTACK | FUNCNAME | GROUPS | HISTCMD | LINENO | PIPESTATUS | _) ;;
            RANDOM | SRANDOM | SHELLOPTS | PPID | UID | EUID | __isolate_code | __isolate_state) ;;
            *) __isolate_print_global "$__isolate_state" ;;
        esac
    done
    builtin printf '%q ' builtin set -- "$@"
    builtin printf '\nbuiltin unset __isolate_from\n'
    builtin trap -p
    builtin shopt -p
    builtin set +o
    builtin alias -p
}

# The error may have come in a function. Each `unset` uncovers the variable that a local one hid.
__isolate_print_global() {
    builtin declare -g "$1"
    for _ in "${FUNCNAME[@]}"; do
        builtin declare -p "$1" >/dev/null || builtin break
        builtin echo "builtin unset -n $1; builtin unset -v $1"
        builtin declare -p "$1"
        if [[ -R $1 ]]; then builtin unset -n "$1"; else builtin unset -v "$1"; fi || builtin break
    done
}

shopt -s expand_aliases
set -E
trap "{ if __isolate_is_fatal; then __isolate_stop \$__isolate_failure; $__isolate_leave; fi; } 2>&-" ERR
trap '{ __isolate_status=$?; __isolate_start_again "$@"; } 2>/dev/null' EXIT
