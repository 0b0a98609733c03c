# Source this from a job script to claim GPUs for as long as that script runs:
#
#   GPUSELECT_REQUEST='-g 2 --min-free 20G --label "run 7"'
#   . gpuselect-hook.sh || exit
#
# The request is a variable because a sourced file cannot tell its own arguments from the script's.

gpuselect_release() {
    eval "$(gpuselect release --shell sh)"
}

# Without its claim a script must not go on, but an interactive shell must not be closed.
case $- in
*i*) gpuselect_stop=return ;;
*) gpuselect_stop=exit ;;
esac

# xargs splits the request into words as a shell would, but runs nothing in it. After an unclosed
# quote it would still run gpuselect with the words so far, so the quotes are checked first.
if ! printf '%s' "${GPUSELECT_REQUEST-}" | xargs true 2>/dev/null; then
    echo "gpuselect: GPUSELECT_REQUEST has a quote that is not closed; close it" >&2
    $gpuselect_stop 2
fi

# A gpuselect that fails prints a line that stops a script with the right status. One that is
# missing or killed prints nothing, so the line after `||` does it.
eval "$(printf '%s' "${GPUSELECT_REQUEST-}" | xargs gpuselect env --shell sh ||
    echo "$gpuselect_stop 1")"
