# One rack's compute trays, as a careful operator would write it: nothing is gathered, both
# controllers write at once, and each wait sleeps through the usual time before it polls.
- hosts: all
  connection: local
  gather_facts: false
  vars:
    login: &login
      baseuri: "{{ bmc }}"
      username: "{{ username }}"
      password: "{{ lookup('env', 'BMC_PASSWORD') }}"
  module_defaults:
    community.general.redfish_command: *login
    community.general.redfish_info: *login
    ansible.builtin.uri:
      url_username: "{{ login.username }}"
      url_password: "{{ login.password }}"
      force_basic_auth: true
      validate_certs: false
  tasks:
    - name: Upload the images
      community.general.redfish_command:
        category: Update
        command: MultipartHTTPPushUpdate
        update_image_file: "{{ item.file }}"
        update_targets: "{{ item.targets }}"
      loop: "{{ images }}"

    - ansible.builtin.pause: {seconds: "{{ waits.write }}"}

    # The HMC's task has no Location, so redfish_command gives no handle to follow it by.
    - name: Wait for the writes
      ansible.builtin.uri:
        url: "https://{{ bmc }}/redfish/v1/TaskService/Tasks?$expand=.($levels=1)"
      register: tasks
      until: tasks.json.Members | map(attribute='TaskState') | list == ['Completed', 'Completed']
      retries: 30
      delay: 2

    - name: Power off
      community.general.redfish_command:
        {category: Systems, command: PowerForceOff, resource_id: System_0}

    - name: Cycle the standby power, for which redfish_command has no command
      ansible.builtin.uri:
        url: "https://{{ bmc }}{{ cycle.uri }}"
        method: POST
        body_format: json
        body: {ResetType: "{{ cycle.reset_type }}"}
        status_code: 204
      register: cycled
      until: cycled is succeeded
      retries: 30
      delay: 2

    - ansible.builtin.pause: {seconds: "{{ waits.cycle }}"}

    - name: Power on
      community.general.redfish_command:
        {category: Systems, command: PowerOn, resource_id: System_0}
      register: powered
      until: powered is succeeded
      retries: 30
      delay: 2

    - ansible.builtin.pause: {seconds: "{{ waits.boot }}"}

    - name: Read the versions back
      community.general.redfish_info: {category: Update, command: GetFirmwareInventory}
      register: found
      until: >-
        versions is subset(found.redfish_facts.firmware.entries | map(attribute='Version') | list)
      retries: 30
      delay: 2
