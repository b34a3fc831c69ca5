"""The tools of this process's feature, under the names by which its `app.yml` imports them."""

from .process import current

globals().update({function.__name__: function for function in current().tools()})
