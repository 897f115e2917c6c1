<?xml version="1.0"?>
<!--
The SO-101's chain to the gripper's body, written from the link lengths that TheRobotStudio publishes.
x points forward and z up. With every joint at zero, the middle of its range, the upper arm stands upright
and the forearm points forward. The SO-100's links are within a millimetre of these; its base is measured
from another point, which moves every pose alike.
-->
<robot name="so101">
  <link name="base"/>
  <link name="shoulder"/>
  <link name="upper_arm"/>
  <link name="forearm"/>
  <link name="wrist"/>
  <link name="gripper"/>
  <joint name="shoulder_pan" type="revolute">
    <parent link="base"/><child link="shoulder"/>
    <origin xyz="0.03884 0 0.0624"/><axis xyz="0 0 -1"/><limit lower="-2" upper="2"/>
  </joint>
  <joint name="shoulder_lift" type="revolute">
    <parent link="shoulder"/><child link="upper_arm"/>
    <origin xyz="0.0304 0 0.0542"/><axis xyz="0 1 0"/><limit lower="-1.8" upper="1.8"/>
  </joint>
  <joint name="elbow_flex" type="revolute">
    <parent link="upper_arm"/><child link="forearm"/>
    <origin xyz="0.028 0 0.11257"/><axis xyz="0 1 0"/><limit lower="-1.7" upper="1.7"/>
  </joint>
  <joint name="wrist_flex" type="revolute">
    <parent link="forearm"/><child link="wrist"/>
    <origin xyz="0.1349 0 0.0052"/><axis xyz="0 1 0"/><limit lower="-1.8" upper="1.8"/>
  </joint>
  <!-- The gripper's z axis points back along the arm, and its jaws sit 2.79 degrees off the vertical. -->
  <joint name="wrist_roll" type="revolute">
    <parent link="wrist"/><child link="gripper"/>
    <origin xyz="0.0611 -0.00018 0" rpy="1.570796 -1.522117 -1.570796"/><axis xyz="0 0 1"/>
    <limit lower="-3.1416" upper="3.1416"/>
  </joint>
</robot>
