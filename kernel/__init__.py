"""The Jupyter kernel for the script language. It may import any package of jobdsl except `cli`."""
