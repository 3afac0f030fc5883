# drive JupyterLab in headless Chromium, and keep screenshots (needs Debian)
prepare
debian_packages chromium chromium-driver fonts-dejavu-core fonts-liberation
export SCREENSHOTS=$state/screenshots
say "screenshots go to $SCREENSHOTS"
exec pytest --numprocesses=0 tests/suites/browser "$@"
