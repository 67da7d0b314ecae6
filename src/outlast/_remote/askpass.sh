#!/bin/sh
# ssh runs this where it would prompt. If this only failed, ssh would send an empty password, and do so again, and the
# server would count each as a failed login. So it ends the ssh that asked, which is its parent.
case $SSH_ASKPASS_PROMPT:$1 in
none:* | *:"Enter passphrase for "* | *"(yes/no"*) exit 1 ;; # ssh tries its next key, or gives up, by itself
*:"Username for '"* | *:"Password for '"*) exit 1 ;; # git asks too, and sends nothing without an answer
esac
printf 'ssh asked "%s", which outlast cannot answer; use a key, or a ControlMaster connection\n' "$1" >&2
kill "$PPID"
exit 1
