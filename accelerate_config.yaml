# A bare `accelerate launch` adapts to a CPU, one GPU or several, and does not read this file.
# To fix the choice, edit it and pass it before the script's name:
#
#     accelerate launch --config_file accelerate_config.yaml scripts/pretrain_roberta_byol.py

compute_environment: LOCAL_MACHINE

# 'NO' is one process on the CPU or on one GPU, whatever num_processes says.
# MULTI_GPU is one process for each GPU. It also starts several processes on a CPU.
distributed_type: 'NO'
num_processes: 1 # over all machines

# Left unset, training takes bf16 where the hardware has it natively: Ampere or newer GPUs, and
# recent CPUs. 'no' is fp32. fp16 suits older GPUs, such as Colab's T4.
# mixed_precision: 'no'

# Several machines: the same file on each, with its own machine_rank. All must see --output_dir.
num_machines: 1
machine_rank: 0
# main_process_ip: the address of machine 0
# main_process_port: 29500
rdzv_backend: static
same_network: true

use_cpu: false
