#!/bin/sh
# Run Splice in the foreground as upstream.sh runs upstream: splice.sh PORT DIR [PROFILE]
set -eu
here=$(cd "$(dirname "$0")" && pwd)
case ${3:-secure-rbac} in
    secure-rbac) option= ;;
    cors) option="--config=$here/profiles/cors.toml" ;;
    *) option="--policy=$here/profiles/$3.yaml" ;;
esac
database=${SPLICE_TEST_DATABASES:+$(cd "$here/../.." && .venv/bin/python -m tests.cluster.databases "$2")}
XDG_STATE_HOME=$2 exec "$here/../../.venv/bin/splice" serve --listen "127.0.0.1:$1" --state "$2" \
    --auth headers --only placement ${option:+"$option"} ${database:+--database "$database"}
