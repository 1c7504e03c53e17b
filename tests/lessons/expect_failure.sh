#!/usr/bin/env bash
# expect_failure.sh PATTERN COMMAND...: passes if the command exits with 1, and its output matches the regular expression.
output=$("${@:2}" 2>&1)
status=$?
echo "$output"
[[ $status == 1 ]] || { echo "expected exit status 1, but got $status" && exit 1; }
[[ $output =~ $1 ]] || { echo "expected output that matches: $1" && exit 1; }
