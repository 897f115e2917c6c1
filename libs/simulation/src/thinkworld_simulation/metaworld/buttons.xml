<!-- Meta-World's table and robot with two buttons. $assets is the folder of Meta-World's assets. -->
<mujoco>
  <compiler meshdir="$assets/sawyer_xyz" texturedir="$assets/sawyer_xyz"/>
  <include file="$assets/scene/basic_scene.xml"/>
  <include file="$assets/objects/assets/xyz_base_dependencies.xml"/>

  <default>
    <default class="button">
      <joint type="slide" axis="0 0 -1" range="0 0.025" limited="true" stiffness="100" damping="10"/>
      <geom type="cylinder" size="0.035 0.015" contype="0" conaffinity="1" condim="1"/>
    </default>
    <default class="housing">
      <geom type="box" size="0.045 0.045 0.015" rgba="0.25 0.25 0.25 1" contype="0" conaffinity="0"/>
    </default>
  </default>

  <worldbody>
    <include file="$assets/objects/assets/xyz_base.xml"/>
    <body name="red" pos="0 0.6 0.015">
      <geom class="housing"/>
      <body pos="0 0 0.03" gravcomp="1">
        <inertial pos="0 0 0" mass="0.1" diaginertia="1e-4 1e-4 1e-4"/>
        <joint name="red" class="button"/>
        <geom name="red" class="button" rgba="0.9 0.05 0.05 1"/>
      </body>
    </body>
    <body name="green" pos="0 0.84 0.015">
      <geom class="housing"/>
      <body pos="0 0 0.03" gravcomp="1">
        <inertial pos="0 0 0" mass="0.1" diaginertia="1e-4 1e-4 1e-4"/>
        <joint name="green" class="button"/>
        <geom name="green" class="button" rgba="0.05 0.75 0.1 1"/>
      </body>
    </body>
    <!-- Meta-World expects a goal marker. This one is invisible. -->
    <site name="goal" size="0.001" rgba="0 0 0 0"/>
  </worldbody>

  <actuator>
    <position ctrllimited="true" ctrlrange="-1 1" joint="r_close" kp="400" user="1"/>
    <position ctrllimited="true" ctrlrange="-1 1" joint="l_close" kp="400" user="1"/>
  </actuator>
  <equality>
    <weld body1="mocap" body2="hand" solref="0.02 1"/>
  </equality>
</mujoco>
