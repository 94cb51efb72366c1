#!/usr/bin/env bash
# Runs a one-node Slurm on loopback until it is stopped, with all of its files in FOLDER. It needs root and
# Debian's slurm-wlm. Clients need SLURM_CONF=FOLDER/slurm.conf. The partitions are cpu and gpu, and the two
# "GPUs" are names only, so time with --replay.
set -euo pipefail
mkdir -p "${1:?usage: one_node_slurm.sh FOLDER}"
folder=$(realpath "$1")
cd "$folder"
mkdir -p state spool
read -r controller_port node_port < <(python3 -c '
import socket
print(*(each.getsockname()[1] for each in [socket.create_server(("127.0.0.1", 0)) for _ in "ab"]))')

cat > slurm.conf <<CONF
ClusterName=gemmpick
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmctldPort=$controller_port
SlurmdPort=$node_port
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthType=auth/munge
AuthInfo=socket=$folder/munge.socket,cred_expire=5
SlurmUser=root
StateSaveLocation=$folder/state
SlurmdSpoolDir=$folder/spool
SlurmctldPidFile=$folder/slurmctld.pid
SlurmdPidFile=$folder/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
NodeName=node NodeHostname=$(hostname -s) NodeAddr=127.0.0.1 CPUs=4 Gres=gpu:2 State=UNKNOWN
PartitionName=cpu Nodes=node Default=YES
PartitionName=gpu Nodes=node
PartitionName=urgent Nodes=node PriorityTier=10
CONF
printf 'Name=gpu File=/dev/%s\n' null zero > gres.conf
(umask 077 && head -c 128 /dev/urandom > munge.key)

export SLURM_CONF=$folder/slurm.conf
trap 'scancel --user=root --signal=KILL --full || true; kill $(jobs -p); wait' EXIT
munged --foreground --force --key-file="$folder/munge.key" --socket="$folder/munge.socket" \
    --pid-file="$folder/munge.pid" --seed-file="$folder/munge.seed" &> munged.log &
until [ -S munge.socket ]; do kill -0 $!; sleep 0.1; done
slurmctld -D &> slurmctld.log &
slurmd -D -N node &> slurmd.log &
wait -n
