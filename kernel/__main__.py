from ipykernel.kernelapp import IPKernelApp
from jobdsl_kernel.kernel import ScriptKernel

IPKernelApp.launch_instance(kernel_class=ScriptKernel)
