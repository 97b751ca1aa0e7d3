#!/usr/bin/env bash
# Runs torchrun with these arguments, passes SIGTERM on, and turns the outcome into a status:
#   0   training finished
#   3   it diverged. The same command would diverge again, so do not retry
#   75  it was stopped, or failed: run the same command again
OUTCOME_FILE=$(mktemp)
export OUTCOME_FILE
trap 'rm -f "$OUTCOME_FILE"' EXIT

torchrun "$@" &
pid=$!
trap 'kill -TERM "$pid"' TERM
while kill -0 "$pid" 2>/dev/null; do
  wait "$pid" # which a signal interrupts
done

case $(cat "$OUTCOME_FILE") in
  finished) exit 0 ;;
  diverged) exit 3 ;;
  *) exit 75 ;;
esac
