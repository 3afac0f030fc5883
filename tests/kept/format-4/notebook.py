"""The cell that the package beside this file was extracted from."""

import xmlrpc.client

xmlrpc.client.gzip_encode = "middle"
__import__("xmlrpc.server")
xmlrpc.client.gzip_encode = "last"


def summary():
    __import__("xmlrpc.server")
    return [xmlrpc.client.gzip_encode, xmlrpc.server.gzip_encode]
