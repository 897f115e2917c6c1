<?xml version="1.0"?>
<!-- The Franka Panda's chain to the flange, from its modified Denavit-Hartenberg parameters. -->
<robot name="panda">
  <link name="l0"/>
  <link name="l1"/>
  <link name="l2"/>
  <link name="l3"/>
  <link name="l4"/>
  <link name="l5"/>
  <link name="l6"/>
  <link name="l7"/>
  <link name="flange"/>
  <joint name="j1" type="continuous"><parent link="l0"/><child link="l1"/><origin xyz="0 0 0.333" rpy="0 0 0"/><axis xyz="0 0 1"/></joint>
  <joint name="j2" type="continuous"><parent link="l1"/><child link="l2"/><origin xyz="0 0 0" rpy="-1.57079632679 0 0"/><axis xyz="0 0 1"/></joint>
  <joint name="j3" type="continuous"><parent link="l2"/><child link="l3"/><origin xyz="0 -0.316 0" rpy="1.57079632679 0 0"/><axis xyz="0 0 1"/></joint>
  <joint name="j4" type="continuous"><parent link="l3"/><child link="l4"/><origin xyz="0.0825 0 0" rpy="1.57079632679 0 0"/><axis xyz="0 0 1"/></joint>
  <joint name="j5" type="continuous"><parent link="l4"/><child link="l5"/><origin xyz="-0.0825 0.384 0" rpy="-1.57079632679 0 0"/><axis xyz="0 0 1"/></joint>
  <joint name="j6" type="continuous"><parent link="l5"/><child link="l6"/><origin xyz="0 0 0" rpy="1.57079632679 0 0"/><axis xyz="0 0 1"/></joint>
  <joint name="j7" type="continuous"><parent link="l6"/><child link="l7"/><origin xyz="0.088 0 0" rpy="1.57079632679 0 0"/><axis xyz="0 0 1"/></joint>
  <joint name="mount" type="fixed"><parent link="l7"/><child link="flange"/><origin xyz="0 0 0.107"/></joint>
</robot>
