# build the manual into dist/site/, check its links and the workflows, and run its samples unless given "site"
mkdir -p "$state"
side_environment docs python=3.12 sphinx=8 myst-parser=5 furo actionlint shellcheck
tools=$state/docs/bin
site=$root/dist/site
rm -rf "$site"
# A broken link or anchor is a warning, and so fails the build.
"$tools/sphinx-build" --quiet --fail-on-warning --fresh-env --conf-dir docs \
    --doctree-dir "$state/doctrees" "$root" "$site"
cp "$site/README.html" "$site/index.html"
"$tools/actionlint" -shellcheck "$tools/shellcheck" .github/workflows/*.yml
say "the site is $site/index.html"
[[ ${1:-} != site ]] || exit 0
prepare
exec pytest --numprocesses=0 tests/product/test_manual.py tests/suites/docs.py "$@"
