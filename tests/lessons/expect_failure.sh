#!/usr/bin/env bash
# expect_failure.sh PROGRAM PATTERN: passes if the program exits with 1, and its output matches the regular expression.
output=$("$1" 2>&1)
status=$?
echo "$output"
[[ $status == 1 ]] || { echo "expected exit status 1, but got $status" && exit 1; }
[[ $output =~ $2 ]] || { echo "expected output that matches: $2" && exit 1; }
