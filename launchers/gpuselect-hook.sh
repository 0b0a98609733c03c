# Source this from a job script to claim GPUs for as long as that script runs:
#
#   GPUSELECT_REQUEST='-g 2 --min-free 20G --label "run 7"'
#   . gpuselect-hook.sh || exit
#
# The request is a variable because a sourced file cannot tell its own arguments from the script's.

gpuselect_release() {
    eval "$(gpuselect release --shell sh)"
}

# xargs splits the request into words as a shell would, but runs nothing in it. After an unclosed
# quote it would still run gpuselect with the words so far, so the quotes are checked first.
if ! printf '%s' "${GPUSELECT_REQUEST-}" | xargs true 2>/dev/null; then
    echo "gpuselect: GPUSELECT_REQUEST has a quote that is not closed; close it" >&2
    return 2
fi

# xargs exits with 123 if gpuselect failed, and gpuselect has then printed a line that fails with
# the right status. After any other failure, such as gpuselect not being found, `false` does that.
eval "$(printf '%s' "${GPUSELECT_REQUEST-}" | xargs gpuselect env --shell sh ||
    [ $? = 123 ] || echo false)"
