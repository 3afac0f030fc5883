# Definitions that xspawn extracted from a notebook.

# Cell In[1]
def summary():
    __import__("xmlrpc.server")
    return [xmlrpc.client.gzip_encode, xmlrpc.server.gzip_encode]
